import json
import shutil
import sys
import threading
import time

import numpy as np
import pytest

import macs_deploy
from helpers import cells, predict, score
from macs_deploy import MacsError
from macs_deploy.core.model import SHIPPED, open_model
from macs_deploy.core.runner import disagreement
from macs_deploy.core.threads import ordered_map
from macs_serving.runtimes import DEVICES, open_runner, openvino


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SHIPPED / "general", tmp_path / "copy")


@pytest.mark.parametrize("runtime", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("int8", 0.05)])
def test_runtimes_and_precisions_agree(runtime, precision, tolerance, stack):
    run = score(stack, runtime=runtime, precision=precision)
    assert (run.record.runtime, run.record.precision) == (runtime, precision)
    exact = cells(score(stack, precision="float32"))[0]
    assert np.abs(cells(run)[0] - exact).mean() <= tolerance * exact.mean()
    difference = predict(stack, runtime=runtime, precision=precision) - predict(
        stack, precision="float32"
    ).astype(int)
    assert np.abs(difference).mean() <= 40 * tolerance


@pytest.mark.parametrize("runtime", DEVICES)
def test_a_runner_takes_any_batch_and_size_and_gives_only_what_was_asked(runtime, stack):
    runner = open_runner(open_model().graph("float32"), ["entropy"], 1, runtime)
    both = runner(np.ascontiguousarray(stack[:2, None, :64, :96]))
    assert list(both) == ["entropy"]
    assert runner(np.zeros((1, 1, 16, 32), "u1"))["entropy"].shape == (1, 1, 1, 2)
    alone = runner(np.ascontiguousarray(stack[1:2, None, :64, :96]))
    np.testing.assert_allclose(both["entropy"][1:], alone["entropy"], atol=1e-5)


def test_outputs_that_a_job_does_not_need_are_not_in_its_compiled_graph(monkeypatch):
    compiled = []
    original = openvino.ov.Core.compile_model
    monkeypatch.setattr(
        openvino.ov.Core, "compile_model", lambda c, m, *a: compiled.append(m) or original(c, m, *a)
    )
    for output in ("probability", "entropy"):
        openvino.Runner(open_model().graph("int8"), [output], 1)
    predicting, scoring = ({op.get_type_name() for op in m.get_ops()} for m in compiled)
    assert {"SoftPlus", "AvgPool"} <= scoring - predicting
    assert "DepthToSpace" in predicting - scoring


def test_the_first_call_into_openvino_is_never_shared_between_threads(monkeypatch):
    monkeypatch.setattr(openvino, "_warm", threading.Event())
    runner, events = openvino.Runner(open_model().graph("int8"), ["entropy"], 2), []
    monkeypatch.setattr(
        runner, "_infer", lambda _: (events.append("in"), time.sleep(0.05), events.append("out"))
    )
    list(ordered_map(runner, range(3), 3))
    assert events[:2] == ["in", "out"]


def break_runner(monkeypatch, when):
    class Wrong(openvino.Runner):
        def __init__(self, graph, *more):
            super().__init__(graph, *more)
            self.precision = graph.stem

        def __call__(self, pixels):
            wrong = when(self.precision, pixels)
            return {k: v * (1 + wrong) for k, v in super().__call__(pixels).items()}

    monkeypatch.setattr(openvino, "Runner", Wrong)


def test_auto_passes_over_a_runtime_that_fails_the_self_test(monkeypatch, stack, copy):
    break_runner(monkeypatch, lambda precision, pixels: True)
    assert score(stack, model=copy).record.runtime == "onnxruntime"
    with pytest.raises(MacsError, match="self-test"):
        score(stack, model=copy, runtime="openvino")


def test_auto_passes_over_a_precision_that_fails_on_this_volume(monkeypatch, stack, copy):
    break_runner(
        monkeypatch, lambda precision, pixels: precision == "int8" and pixels.shape[-1] == 128
    )
    record = score(stack, model=copy).record
    assert (record.runtime, record.precision) == ("openvino", "float32")
    with pytest.raises(MacsError, match="spot check"):
        score(stack, model=copy, runtime="openvino", precision="int8")


def test_a_named_runtime_that_is_missing_fails_with_the_remedy(monkeypatch, stack, copy):
    monkeypatch.delitem(sys.modules, "macs_serving.runtimes.onnxruntime", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(MacsError, match=r"pip install '.\[onnxruntime\]'"):
        score(stack, model=copy, runtime="onnxruntime")


def test_a_gpu_that_is_not_there_is_an_error(stack):
    with pytest.raises(MacsError, match=r"(?i)cuda"):
        score(stack, runtime="onnxruntime", device="cuda:99")


def test_nan_is_the_greatest_disagreement():
    assert disagreement({"a": np.array([np.nan])}, {"a": np.ones(1)}) == np.inf


@pytest.mark.parametrize(
    "name", ["int8.onnx", "float32.onnx", "self-test.safetensors", "model.json"]
)
def test_a_damaged_model_is_named(name, copy, stack):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    with pytest.raises(MacsError, match="damaged"):
        score(stack, model=copy)


def test_a_newer_format_asks_for_an_upgrade(copy):
    (copy / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(MacsError, match="newer"):
        macs_deploy.info(copy)
