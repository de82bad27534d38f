"""Every architecture meets the same contract, in PyTorch and as a fused graph."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from helpers import runner_of
from macs_core.models.cpu import CpuRunner
from macs_core.models.graph import disagreement, run_image
from macs_export.fused import Fused
from macs_export.graphs import quantise, trace, unsigned
from macs_export.rewrites import for_int8
from macs_export.specialise import specialise
from macs_serving.inference.runtimes import onnxruntime, openvino
from macs_serving.inference.runtimes import torch as in_torch
from macs_training.data.windows import as_batch
from macs_training.networks import ARCHITECTURES, build, laplace
from macs_training.networks.laplace import PRIOR
from macs_training.networks.weights import Fits


@pytest.fixture(params=ARCHITECTURES)
def network(request, stack):
    torch.manual_seed(0)
    network = build(request.param, 4)
    with torch.no_grad():
        for _ in range(30):  # Settles batch norm, so that activations have a realistic size.
            network(as_batch(stack[0, :128, :128]))
    return network.eval().requires_grad_(False)


def test_the_papers_unet_has_its_published_size():
    with torch.device("meta"):
        assert round(sum(p.numel() for p in build("unet").parameters()) / 1e6) == 31


def test_shapes(network):
    logits, features, deepest = network.activations(torch.zeros(2, 1, 64, 96))
    s = network.shuffle
    assert logits.shape == (2, s * s, 64 // s, 96 // s)
    assert features.shape[2:] == logits.shape[2:]
    assert deepest.shape[2:] == (64 // network.deepest_px, 96 // network.deepest_px)
    assert network(torch.zeros(2, 1, 64, 96)).shape == (2, 1, 64, 96)


def test_nothing_beyond_the_halo_reaches_a_block(network):
    def inside(margin):
        start = network.halo_px + 32
        image = torch.full((1, 1, 2 * start + 32, 2 * start + 32), torch.nan)
        image[..., start - margin : margin - start, start - margin : margin - start] = 128
        return network(image)[..., start:-start, start:-start]

    assert inside(network.halo_px).isfinite().all()
    assert not inside(network.halo_px - 32).isfinite().all()


def plain_laplace(network, fitted_on, image):
    """Entropy, variance and probability of each pixel, one logit at a time in float64."""
    weights = np.column_stack([network.head.weight[:, :, 0, 0], network.head.bias]).astype("f8")
    s = network.shuffle

    def features(grey):
        z = network.activations(as_batch(grey)).features[0].double().numpy()
        return np.concatenate([z, np.ones_like(z[:1])]).transpose(1, 2, 0)

    entropy, variance, probability = np.empty((3, *image.shape))
    for k, w in enumerate(weights):
        z = features(fitted_on).reshape(-1, len(w))
        p = 1 / (1 + np.exp(-z @ w))
        hessian = PRIOR + (p * (1 - p)) @ z**2
        z = features(image)
        p = 1 / (1 + np.exp(-z @ w))
        pixels = np.s_[k // s :: s, k % s :: s]
        entropy[pixels] = -p * np.log(p) - (1 - p) * np.log(1 - p)
        variance[pixels], probability[pixels] = (z**2 / hessian).sum(-1), p
    return entropy, variance, probability


@pytest.mark.parametrize("runtime", [openvino, onnxruntime, in_torch], ids=lambda m: m.__name__)
def test_the_fused_graph_matches_plain_float64(network, runtime, stack, tmp_path, monkeypatch):
    fitted_on, image = stack[1, :64, :128], stack[2, :96, :160]
    graph = tmp_path / "float32.onnx"
    module = Fused(network, Fits.of(network, [fitted_on]))
    graph.write_bytes(trace(module, fitted_on).SerializeToString())
    names = ["entropy", "variance", "probability", "uncertainty"]
    monkeypatch.setattr(in_torch, "load_module", lambda model: module)
    result = run_image(runner_of(runtime, graph, names), image)

    entropy, variance, probability = plain_laplace(network, fitted_on, image)
    for name, values in {"entropy": entropy, "variance": variance}.items():
        np.testing.assert_allclose(
            result[name], values.reshape(6, 16, 10, 16).mean((1, 3)), rtol=2e-4
        )
    assert np.abs(result["probability"] - 255 * probability).max() < 0.51
    score = ((entropy + variance / 2) / np.log(2)).clip(0, 1)
    assert np.abs(result["uncertainty"] - 255 * score).max() < 0.51


def test_fusing_relus_for_cudnn_changes_nothing(network, stack, monkeypatch):
    pytest.importorskip("cuda.bindings")
    from macs_serving.inference.runtimes.torch_cuda import fuse_relus

    calls, image = [], stack[1, :64, :96]
    monkeypatch.setattr(
        torch, "cudnn_convolution_relu", lambda *a: calls.append(a) or torch.conv2d(*a).relu()
    )
    module = specialise(Fused(network, Fits.of(network, [image])), ["entropy"], "float32")
    before = module(pixels := torch.tensor(image)[None, None])
    fuse_relus(module)
    torch.testing.assert_close(module(pixels), before)
    assert len(calls) >= 10


def test_the_rewrites_for_int8_change_nothing(network, stack, tmp_path):
    image, outputs = stack[1, :64, :96], []
    traced = trace(Fused(network, Fits.of(network, [image])), image)
    for graph in traced, (rewritten := for_int8(traced)):
        (path := tmp_path / "graph.onnx").write_bytes(graph.SerializeToString())
        outputs.append(run_image(CpuRunner(path, ["entropy"], 1), stack[2, :96, :160]))
    assert disagreement(*outputs) < 1e-5
    assert "ConvTranspose" not in {node.op_type for node in rewritten.graph.node}


@given(st.floats(-60, 60, width=32))
def test_entropy_is_right_however_sure_the_network_is(logit):
    p, q = expit(logit), expit(-logit)
    exact = p * np.logaddexp(0, -logit) + q * np.logaddexp(0, logit)
    assert laplace.entropy(torch.tensor(logit)).item() == pytest.approx(exact, rel=2e-5, abs=0)


def test_int8_on_openvino_is_what_the_graph_says(network, stack, tmp_path):
    image = stack[1, :128, :128]
    traced = trace(Fused(network, Fits.of(network, [image])), image)
    signed, shifted = tmp_path / "signed.onnx", tmp_path / "shifted.onnx"
    signed.write_bytes((graph := quantise(traced, [image])).SerializeToString())
    shifted.write_bytes(unsigned(graph).SerializeToString())
    written = run_image(runner_of(onnxruntime, signed, ["variance"]), image)
    computed = run_image(CpuRunner(shifted, ["variance"], 1), image)
    assert disagreement(computed, written) < 0.03
