"""All that can be checked of TensorRT and the CUDA lanes without a GPU."""

import gc
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import macs_deploy
from helpers import predict, runner_of, score, scores_of
from macs_core.cache import cache_folder
from macs_core.models.folder import SELF_TEST, open_model
from macs_core.models.graph import SCORING_OUTPUTS, disagreement, run_image
from macs_core.models.manifest import SYMMETRIC_INT8
from macs_core.threads import gpu_count
from macs_deploy import MacsError
from macs_export import parity
from macs_serving.inference.runtimes import engine, onnxruntime
from macs_serving.inference.runtimes.subgraph import subgraph
from macs_serving.inference.runtimes.tensorrt_build import build_engine, profiles

SYMBOLS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry
getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins"""


@pytest.fixture(scope="module")
def models(dataset, stack, tmp_path_factory):
    """Each architecture and an ensemble. A briefly trained one need not rank patches stably."""
    folder = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parity, "MIN_SPEARMAN", -1)
        patch.setattr(parity, "MAX_DICE_DIFFERENCE", 1)
        unet = macs_deploy.train(dataset, out=folder / "unet", arch="unet", width=4, steps=30)
        sources = ["cremi-a", "snemi3d", "fib25"]
        ensemble = macs_deploy.weigh(
            stack[:2], folder / "ensemble", source=sources, method="equal", pixel_size=4
        )
    shipped = {"slim": "general", "compact": "fib25", "resunet": "cremi-a", "deeplab": "snemi3d"}
    return {k: open_model(v) for k, v in shipped.items()} | {"unet": unet, "ensemble": ensemble}


each_model = pytest.mark.parametrize(
    "kind", ["slim", "compact", "resunet", "deeplab", "unet", "ensemble"]
)


# Timing caches do nothing in TensorRT-RTX.
rtx_warns = pytest.mark.filterwarnings("ignore:.*Timing cache:DeprecationWarning")


@rtx_warns
@each_model
@pytest.mark.parametrize("graph", ["float32", "float16", SYMMETRIC_INT8])
def test_tensorrt_rtx_builds_every_graph(kind, graph, models):
    rtx, model = pytest.importorskip("tensorrt_rtx"), models[kind]
    timings = b""
    for job in SCORING_OUTPUTS, ("probability", "uncertainty"):
        wanted = subgraph(model.graph(graph), [n for n in job if n in model.manifest.outputs])
        built, timings = build_engine(rtx, wanted, profiles(model.manifest)[0], timings)
        assert len(built) > 10_000


def test_a_graph_that_tensorrt_cannot_read_is_named():
    rtx, model = pytest.importorskip("tensorrt_rtx"), open_model()
    graph = onnx.load(model.graph("float32"))
    graph.graph.node[4].op_type = "Unheard"
    with pytest.raises(MacsError, match="cannot read the graph"):
        build_engine(rtx, graph.SerializeToString(), profiles(model.manifest)[0], b"")


@each_model
@pytest.mark.parametrize("graph", ["float16", SYMMETRIC_INT8])
def test_the_gpu_graphs_pass_the_self_test_on_a_cpu(kind, graph, models):
    expected = models[kind].arrays(SELF_TEST)
    pixels = expected.pop("pixels")
    runner = runner_of(onnxruntime, models[kind].graph(graph), list(expected))
    assert disagreement(run_image(runner, pixels), expected) <= parity.TOLERANCE[graph]


@each_model
def test_int8_is_symmetric_with_weights_per_channel_and_float_biases(kind, models):
    graph = onnx.load(models[kind].graph(SYMMETRIC_INT8)).graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    assert len(nodes) > 20
    for values, scale, zero in ([stored.get(name) for name in node.input] for node in nodes):
        assert zero.dtype == np.int8 and not zero.any()
        assert scale.ndim == 0 if values is None else (values.ndim, scale.ndim) == (4, 1)


@each_model
def test_float16_keeps_the_head_and_all_after_it_in_float32(kind, models):
    graph = onnx.load(models[kind].graph("float16")).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:  # The exporter stores equal tensors once.
        if node.op_type == "Identity":
            types[node.output[0]] = types.get(node.input[0])
    makers = {name: node for node in graph.node for name in node.output}

    def ancestors(names):
        seen, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                pending += makers[name].input if name in makers else []
        return seen

    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    inner = ancestors(node.input[0] for node in convolutions)
    assert {node.output[0] in inner for node in convolutions} == {True, False}
    for node in convolutions:
        wanted = onnx.TensorProto.FLOAT16 if node.output[0] in inner else onnx.TensorProto.FLOAT
        assert types.get(node.input[1], onnx.TensorProto.FLOAT) == wanted


@pytest.mark.skipif(not find_spec("tensorrt_bindings"), reason="No bindings for this platform.")
def test_every_tensorrt_name_that_we_call_is_in_the_real_bindings(gpu):
    """The product runs on the simulation's names alone, and each of those must be real."""
    Path("empty.c").write_text("".join(f"void {name}(void) {{}}" for name in SYMBOLS.split()))
    for name in "libnvinfer.so.11", "libnvinfer_plugin.so.11", "libnvonnxparser.so.11":
        subprocess.run(["cc", "-shared", "-fPIC", "empty.c", "-o", name], check=True)
    ours = {"nptype": gpu.trt.nptype} | {
        f"{name}.{member}": value
        for name, kind in vars(gpu.trt).items()
        if isinstance(kind, type)
        for member, value in vars(kind).items()
        if not member.startswith("_") or (member == "__init__" and name[0] != "I")
    }
    code = """
import inspect, json, operator, sys, tensorrt_bindings as trt
docs = {name: operator.attrgetter(name)(trt).__doc__ for name in sys.argv[1:]}
print(json.dumps([trt.__version__, docs | {"nptype": f"nptype{inspect.signature(trt.nptype)} ->"}]))
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(Path.cwd())}
    output = subprocess.check_output([sys.executable, "-c", code, *ours], env=environment)
    version, docs = json.loads(output)
    assert version.startswith("11.") and len(docs) > 25
    for name, function in ours.items():
        if callable(function):
            taken = list(inspect.signature(function).parameters)
            forms = re.findall(rf"{name.split('.')[-1]}\((.*)\) ->", docs[name])
            assert any(accepts(form, taken) for form in forms), (name, forms)


def accepts(signature, names):
    """Do a real function's parameters begin with `names`, and have defaults from there on?"""
    parameters = re.sub(r"\[.*?\]+|<.*?>", "", signature).split(", ")
    begin = [parameter.split(":")[0] for parameter in parameters[: len(names)]]
    return begin == names and all("=" in parameter for parameter in parameters[len(names) :])


@pytest.mark.skipif(gpu_count(), reason="A real driver would act on the simulated addresses.")
def test_the_real_cuda_bindings_accept_every_call_that_we_make(gpu, stack, monkeypatch):
    from cuda.bindings import driver as real

    names, called = [name for name in dir(gpu.driver) if name.startswith("cu")], set()

    def checked(name, simulated):
        def call(*arguments):
            # The bindings convert their arguments first, and only then miss the driver.
            with pytest.raises(Exception, match=r"libcuda|not found|CUDA driver|\"cuda\""):
                getattr(real, name)(*arguments)
            called.add(name)
            return simulated(*arguments)

        return call

    for name in names:
        monkeypatch.setattr(gpu.driver, name, checked(name, getattr(gpu.driver, name)))
    score(stack, threads=1)
    gc.collect()
    assert called == set(names)


def test_auto_takes_tensorrt_replays_graphs_and_moves_only_cells(gpu, stack):
    record = score(stack, threads=1).record
    assert (record.runtime, record.device, record.precision) == ("tensorrt", "cuda", "float16")
    assert gpu.driver.launches >= len(stack) - 1
    assert gpu.driver.downloaded < stack.size / 3
    gc.collect()
    assert not gpu.driver.memory and not gpu.driver.graphs and not gpu.driver.streams


def test_auto_passes_over_a_tensorrt_that_computes_wrongly(gpu, stack, monkeypatch):
    monkeypatch.setattr(gpu.trt.IExecutionContext, "execute_async_v3", lambda *_: True)
    assert score(stack).record.runtime == "openvino"
    with pytest.raises(MacsError, match="self-test"):
        score(stack, runtime="tensorrt")


@pytest.mark.parametrize("fault", [None, "damaged", "cut", "refused", "version", "graph", "gpu"])
def test_a_cached_engine_is_used_only_if_it_is_sound(fault, gpu, stack, monkeypatch):
    first = scores_of(score(stack[:1]))
    (file,) = cache_folder().glob("*.engine")
    options, load, refusals = {}, gpu.trt.Runtime.deserialize_cuda_engine, [None]
    if fault == "damaged":
        file.write_bytes(file.read_bytes()[:-5000] + bytes(5000))
    elif fault == "cut":
        file.write_bytes(b"")
    elif fault == "refused":
        picky = lambda *a: refusals.pop() if refusals else load(*a)  # noqa: E731
        monkeypatch.setattr(gpu.trt.Runtime, "deserialize_cuda_engine", picky)
    elif fault == "version":
        gpu.trt.__version__ = "11.5"
    elif fault == "graph":
        options = {"precision": "float32"}
    elif fault == "gpu":
        monkeypatch.setattr(gpu.driver, "cuDeviceTotalMem", lambda _: (gpu.driver.cuInit(0)[0], 1))
    for _ in range(2):
        engine._in_use.clear()
        run = score(stack[:1], runtime="tensorrt", **options)
        np.testing.assert_allclose(scores_of(run)[0], first[0], rtol=0.01)
    # Each build starts from the kernel timings of earlier ones on the same GPU and version.
    later = [] if fault is None else [b""] if fault in ("version", "gpu") else [b"timed"]
    assert gpu.state.builds == [b"", *later]


def test_a_cache_that_cannot_be_written_costs_only_time(gpu, stack, caplog):
    shutil.rmtree(cache_folder())
    cache_folder().touch()
    assert score(stack[:1], runtime="tensorrt").queue
    assert "MACS_CACHE" in caplog.text


def test_little_memory_means_smaller_blocks_and_the_same_result(gpu, stack):
    wide = np.tile(stack[:1], (1, 1, 4))
    exact = predict(wide, runtime="openvino", precision="float32").astype(int)
    gpu.state.largest_side, gpu.driver.largest_allocation = 1500, 200_000
    assert np.abs(predict(wide, runtime="tensorrt", precision="float32") - exact).max() <= 1
    assert len(gpu.state.builds) == 3
    engine._in_use.clear()
    gpu.state.largest_side = 100
    with pytest.raises(MacsError, match="too little memory"):
        predict(wide, runtime="tensorrt")


def test_a_missing_tensorrt_is_named_with_its_extra(gpu, stack, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(MacsError, match=r"pip install '.\[tensorrt\]'"):
        score(stack, runtime="tensorrt")
