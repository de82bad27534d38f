import copy
import pickle
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional as F

import macs_deploy
from helpers import dice, predict, score
from macs_core.models.folder import open_model
from macs_core.preprocessing.intensity import Levels
from macs_core.preprocessing.target import Target
from macs_deploy import MacsError
from macs_export.importing.inputs import scaling
from macs_export.importing.state_dict import read_state_dict, to_network
from macs_training.data.windows import as_batch
from macs_training.networks.weights import load_weights


def published_state(inputs=1, outputs=1, width=2):
    """Random weights under the keys that the MACS authors' code saves."""
    torch.manual_seed(0)
    layers = {"final_conv": nn.Conv2d(width, outputs, 1)}
    doubles = {"downs.0": (inputs, width), "bottleneck": (8 * width, 16 * width)}
    for i in range(4):
        w = width << (3 - i)
        layers[f"ups.{2 * i}"] = nn.ConvTranspose2d(2 * w, w, 2, 2)
        doubles[f"ups.{2 * i + 1}"] = 2 * w, w
        doubles.setdefault(f"downs.{3 - i}", (w // 2, w))
    for name, (a, b) in doubles.items():
        for index, channels in ((0, a), (3, b)):
            layers[f"{name}.net.{index}"] = nn.Conv2d(channels, b, 3)
            layers[f"{name}.net.{index + 1}"] = norm = nn.BatchNorm2d(b)
            (
                norm.running_mean.normal_(0, 0.1),
                norm.running_var.uniform_(0.05, 0.3),
                norm.bias.data.uniform_(0, 0.5),
            )
    return {f"{n}.{k}": v for n, layer in layers.items() for k, v in layer.state_dict().items()}


def published_logits(state, x):
    def of(name, *parts):
        return [state[f"{name}.{part}"] for part in parts or ("weight", "bias")]

    def double(name, x):
        for i in (0, 3):
            x = F.conv2d(x, *of(f"{name}.net.{i}"), padding=1)
            x = F.batch_norm(
                x, *of(f"{name}.net.{i + 1}", "running_mean", "running_var", "weight", "bias")
            ).relu()
        return x

    skips = []
    for i in range(4):
        skips.append(double(f"downs.{i}", x))
        x = F.max_pool2d(skips[-1], 2)
    x = double("bottleneck", x)
    for i in range(4):
        x = F.conv_transpose2d(x, *of(f"ups.{2 * i}"), stride=2)
        x = double(f"ups.{2 * i + 1}", torch.cat([skips.pop(), x], 1))
    return F.conv2d(x, *of("final_conv"))


@pytest.fixture(scope="module")
def own(stack):
    return np.ascontiguousarray(stack[:1, :320, :448])


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 2)])
def test_a_state_dict_gives_the_logits_of_the_network_that_saved_it(inputs, outputs, own):
    state = published_state(inputs, outputs)
    torch.save({"state_dict": {f"module.{k}": v for k, v in state.items()}}, "net.pth")
    scale = scaling("unit", Levels(150, 30), own.dtype, 1)
    network = to_network(read_state_dict(Path("net.pth")), scale, None, Path("net.pth"))
    raw = as_batch(own[0])
    expected = published_logits(state, raw.expand(1, inputs, -1, -1) / 255)
    expected = expected if outputs == 1 else expected[:, 1:] - expected[:, :1]
    assert expected.std() > 0.01
    torch.testing.assert_close(network((raw - 150) / 30 * 40 + 128), expected, atol=1e-4, rtol=1e-4)


def test_an_imported_state_dict_is_a_whole_model(own):
    torch.save(state := published_state(), "net.pth")
    model = macs_deploy.import_model("net.pth", trained_on=own, out="m")
    expected = 255 * published_logits(state, as_batch(own[0]) / 255).sigmoid()[0].numpy()
    assert np.abs(predict(own, model=model, precision="float32") - expected).mean() < 1
    assert score(own, model=model).queue[0].variance > 0


def test_loading_runs_no_code(own):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    torch.save({"downs.0.net.0.weight": Trap()}, "a.pth")
    Path("b.pt").write_bytes(pickle.dumps(Trap(), protocol=2))
    for name in ("a.pth", "b.pt"):
        with pytest.raises(MacsError, match="could run code"):
            macs_deploy.import_model(name, trained_on=own, out="m")
    assert not Path("sprung").exists()


class Disguised(nn.Module):
    """The shipped network, behind other frameworks' conventions."""

    def __init__(self, own, before, after):
        super().__init__()
        self.network = copy.deepcopy(load_weights(open_model())[0])
        self.levels = Target.open(own).at_scale(1).levels(0)
        self.before, self.after = before, after

    def forward(self, x):
        mean, std = self.levels
        return self.after(self.network((self.before(x) - mean) / std * 40 + 128))


def unit(x):
    return x * 255


def save_onnx(
    own,
    before=unit,
    after=lambda f: f,
    shape=(1, 1, 64, 64),
    free=(2, 3),
    opset=17,
    dtype=torch.float32,
):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Disguised(own, before, after).eval(),
            (torch.zeros(shape, dtype=dtype),),
            "net.onnx",
            dynamo=False,
            opset_version=opset,
            input_names=["image"],
            dynamic_axes={"image": {axis: f"axis{axis}" for axis in free}},
        )
    return "net.onnx"


IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
FORMS = {
    "logits": {},
    "probabilities, opset 11": {"after": torch.sigmoid, "opset": 11},
    "cell interior, opset 20": {"after": lambda f: (-f).sigmoid(), "opset": 20},
    "two logits": {"after": lambda f: torch.cat([1 - f / 2, 1 + f / 2], 1)},
    "softmax, membrane first": {"after": lambda f: torch.cat([f, 0 * f], 1).softmax(1)},
    "no channel axis": {"after": lambda f: f[:, 0]},
    "bytes": {"before": lambda x: x.float(), "dtype": torch.uint8},
    "rgb imagenet": {
        "before": lambda x: 255 * (x * IMAGENET[1] + IMAGENET[0]).mean(1, True),
        "shape": (1, 3, 64, 64),
    },
    "channels last": {
        "before": lambda x: 255 * x.permute(0, 3, 1, 2),
        "after": lambda f: f.sigmoid().permute(0, 2, 3, 1),
        "shape": (1, 64, 64, 1),
        "free": (1, 2),
    },
}
TILED = {
    "fixed size": {
        "before": lambda x: 255 * x.reshape(1, 1, 256, 256),
        "shape": (1, 1, 256, 256),
        "free": (),
    },
    "valid convolutions": {
        "after": lambda f: f[..., 20:-20, 20:-20],
        "shape": (1, 1, 224, 288),
        "free": (),
    },
    "global pooling": {"after": lambda f: f + 0.02 * f.mean((2, 3), True)},
}


@pytest.mark.parametrize("form", FORMS | TILED)
def test_onnx_conventions_are_worked_out(form, own):
    model = macs_deploy.import_model(
        save_onnx(own, **(FORMS | TILED)[form]), trained_on=own, out="m"
    )
    result, expected = predict(own, model=model), predict(own, precision="float32")
    assert dice(result > 127, expected > 127) > (0.95 if form in TILED else 0.99)
    assert (model.manifest.tile_px is not None) == (form in TILED)
    assert form in TILED or model.manifest.halo_px == open_model().manifest.halo_px
    assert np.abs(predict(own, model=model, block=128).astype(int) - result).max() <= 1


@pytest.mark.parametrize("form", ["two logits", "fixed size"])
def test_an_import_joins_an_ensemble_and_teaches(form, own):
    macs_deploy.import_model(save_onnx(own, **(FORMS | TILED)[form]), trained_on=own, out="m")
    ensemble = macs_deploy.weigh(own, "e", source=["m", "cremi-a"], cap={"m": 0.6})
    assert ensemble.manifest.weights["m"] == pytest.approx(0.6, abs=1e-3)
    assert (
        dice(predict(own, model=ensemble, runtime="onnxruntime") > 127, predict(own) > 127) > 0.85
    )
    assert macs_deploy.distill(own, "s", teacher=ensemble, steps=1, width=4).manifest.parents == [
        "e"
    ]


def package(description):
    with zipfile.ZipFile("net.zip", "w") as archive:
        archive.write("net.onnx", "weights.onnx")
        archive.writestr("rdf.yaml", yaml.safe_dump(description))
    return "net.zip"


@pytest.mark.parametrize(
    "steps",
    [
        [{"name": "zero_mean_unit_variance", "kwargs": {"mode": "fixed", "mean": 60, "std": 7}}],
        [
            {"id": "ensure_dtype"},
            {"id": "scale_linear", "kwargs": {"gain": 1 / 7, "offset": -60 / 7}},
        ],
    ],
)
def test_a_bioimageio_package_brings_its_own_normalisation(steps, own):
    save_onnx(own, before=lambda x: 7 * x + 60)
    description = {
        "license": "MIT",
        "inputs": [{"axes": "bcyx", "preprocessing": steps}],
        "outputs": [{"postprocessing": [{"name": "sigmoid"}]}],
        "weights": {"onnx": {"source": "./weights.onnx"}},
    }
    model = macs_deploy.import_model(package(description), trained_on=own, out="m")
    assert dice(predict(own, model=model) > 127, predict(own, precision="float32") > 127) > 0.99
    assert model.manifest.training_data[0].terms == "MIT"


def test_what_cannot_be_imported_is_named(own):
    def refused(file, message):
        with pytest.raises(MacsError, match=message):
            macs_deploy.import_model(file, trained_on=own, out="m")

    refused(save_onnx(own, after=lambda f: f.mean((2, 3))), "no map")
    refused(save_onnx(own, after=lambda f: torch.cat([f] * 3, 1)), "3 outputs")
    refused(package({"weights": {"pytorch_state_dict": {}}}), "needs ONNX weights")
    refused(package({"weights": {"onnx": {"source": "../net.onnx"}}}), "not inside")
    Path("net.onnx").write_text("no graph")
    refused("net.onnx", "Cannot import")
    torch.save({"conv.weight": torch.zeros(1)}, "other.pt")
    refused("other.pt", "not the MACS U-Net")
    assert not list(Path().glob("m*"))
