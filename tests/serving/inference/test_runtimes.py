import gc
import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import macs_deploy
from helpers import cli, predict, score, scores_of
from macs_core.models import cpu
from macs_core.models.cpu import CpuRunner
from macs_core.models.folder import SHIPPED, open_model
from macs_core.models.graph import GAIN, OFFSET, PIXELS, disagreement, run_image
from macs_core.preprocessing.intensity import Levels, byte_scaling, normalise
from macs_core.runs.folder import open_run
from macs_core.threads import gpu_count, ordered_map
from macs_deploy import MacsError
from macs_serving.inference.runtimes import catalogue, engine, openvino
from macs_serving.inference.runtimes.catalogue import BACKENDS, Choice
from macs_serving.inference.runtimes.engine import open_engine
from macs_serving.inference.runtimes.pieces import InPieces, TooLarge


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SHIPPED / "general", tmp_path / "copy")


@pytest.fixture(
    params=[*BACKENDS, "simulated"],
    ids=lambda b: getattr(b, "runtime", b) + "-" + getattr(b, "device", "tensorrt"),
)
def backend(request):
    """The contract tests run on every runtime and device that this machine has."""
    if request.param == "simulated":
        request.getfixturevalue("gpu")
        return BACKENDS[0]
    present = {"cpu": True, "cuda": gpu_count(), "mps": torch.backends.mps.is_available()}
    if not present[request.param.device]:
        pytest.skip(f"This machine has no {request.param.device} device.")
    return request.param


def engine_of(backend, outputs, threads=1):
    choice = Choice(backend.runtime, backend.device, "float32")
    return open_engine(open_model(), outputs, [], choice, threads)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-4), ("float16", 2e-3), ("int8", 0.05)]
)
def test_runtimes_and_precisions_agree(backend, precision, tolerance, stack):
    stack = stack[:2, :256, :320]
    asked = {"runtime": backend.runtime, "device": backend.device, "precision": precision}
    if precision not in backend.precisions:
        with pytest.raises(MacsError, match=f"not {precision}"):
            score(stack, **asked)
        return
    run, reference = score(stack, **asked), {"runtime": "openvino", "precision": "float32"}
    assert run.record.model_dump(include=set(asked)) == asked
    exact = scores_of(score(stack, **reference))[0]
    assert np.abs(scores_of(run)[0] - exact).mean() <= tolerance * exact.mean()
    difference = predict(stack, **asked) - predict(stack, **reference).astype(int)
    assert np.abs(difference).mean() <= 40 * tolerance


def test_a_runner_takes_any_size_from_any_thread_and_gives_only_what_was_asked(backend, stack):
    run = engine_of(backend, ["entropy", "probability"], threads=3).run
    exact = CpuRunner(open_model().graph("float32"), ["entropy"], 1)
    sizes = [(16, 32), *[(64, 96)] * 12, (160, 48), *[(96, 64)] * 12, (16, 16)]
    images = [stack[None, n % 5, None, n : n + h, :w].copy() for n, (h, w) in enumerate(sizes)]
    for image, outputs in zip(
        images, list(ordered_map(run, [{PIXELS: i} for i in images], 5)), strict=True
    ):
        assert list(outputs) == ["entropy", "probability"]
        assert (outputs["probability"].shape, outputs["probability"].dtype) == (image.shape, "u1")
        np.testing.assert_allclose(outputs["entropy"], exact({PIXELS: image})["entropy"], atol=1e-4)


def test_a_batch_of_raw_bytes_gives_what_each_normalised_image_does(backend, stack):
    opened, levels = engine_of(backend, ["entropy", "probability"]), [(130, 25), (90, -60), (7, 3)]
    images, (gain, offset, exact) = stack[:3, :64, :96], byte_scaling(*np.transpose(levels) + 0.123)
    assert exact.all()
    scaling = {GAIN: gain, OFFSET: offset}
    inputs = {name: values.astype("f4").reshape(3, 1, 1, 1) for name, values in scaling.items()}
    opened.expect([images.shape])
    together = opened.run(inputs | {PIXELS: images[:, None].copy()})
    for n, pair in enumerate(levels):
        alone = run_image(opened.run, normalise(images[n], Levels(*np.add(pair, 0.123))))
        assert disagreement({name: values[n] for name, values in together.items()}, alone) < 1e-4


def test_an_expected_shape_changes_no_result(backend, stack):
    opened = engine_of(backend, ["entropy", "probability"])
    before = opened.run(image := {PIXELS: stack[:1, None, :96, :160].copy()})
    opened.expect([(1, 96, 160)])
    assert disagreement(opened.run(image), before) < 1e-4


@given(st.integers(2, 20), st.integers(2, 28), st.integers(325, 360))
@settings(max_examples=8)
def test_a_block_cut_to_fit_memory_gives_the_same_result(stack, rows, columns, limit):
    whole = CpuRunner(open_model().graph("float32"), ["entropy", "probability"], 1)

    def small(inputs):
        if inputs[PIXELS].size > limit**2:
            raise TooLarge("Full.")
        return whole(inputs)

    image = {PIXELS: stack[:2, None, : 16 * rows, : 16 * columns].copy()}
    assert (
        disagreement(InPieces(small, open_model().manifest.halo_px, 16)(image), whole(image)) < 1e-4
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="This machine has no GPU.")
def test_torch_goes_on_with_smaller_blocks_when_the_gpu_is_full(stack, caplog):
    wide, job = np.tile(stack[:4], (1, 13, 10)), {"runtime": "torch", "device": "cuda"}
    roomy = scores_of(score(wide, **job))[0]
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(4e8 / torch.cuda.mem_get_info()[1])
    try:
        with caplog.at_level("INFO"):
            cramped = scores_of(score(wide, **job))[0]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "smaller blocks" in caplog.text
    assert np.abs(cramped - roomy).mean() < 2e-3 * roomy.mean()


def test_memory_that_holds_no_block_at_all_is_an_error():
    def full(pixels):
        raise TooLarge("Full.")

    with pytest.raises(MacsError, match="Full"):
        InPieces(full, 64, 16)({PIXELS: np.zeros((1, 1, 1024, 1024), "u1")})


@pytest.mark.parametrize(
    ("gpus", "volume_px", "expected"),
    [
        (0, 10**12, ["openvino cpu", "onnxruntime cpu"]),
        (1, 10**6, ["tensorrt cuda", "openvino cpu"]),
        (1, 10**12, ["tensorrt cuda", "torch cuda", "onnxruntime cuda", "openvino cpu"]),
    ],
)
def test_the_order_of_auto(gpus, volume_px, expected, monkeypatch):
    monkeypatch.setattr(catalogue, "gpu_count", lambda: gpus)
    order = [f"{b.runtime} {b.device}" for b in Choice().candidates(volume_px)]
    assert order[: len(expected)] == expected


@pytest.mark.skipif(gpu_count(), reason="This machine has a GPU.")
def test_onnxruntime_never_takes_the_cpu_for_a_gpu(monkeypatch, stack):
    monkeypatch.setattr(catalogue, "gpu_count", lambda: 1)
    with pytest.raises(MacsError, match=r"Cannot run onnxruntime float16 on cuda|not available"):
        score(stack, runtime="onnxruntime")


@pytest.mark.parametrize("option", [("--runtime", "tensorrt"), ("--device", "cuda")])
def test_asking_for_a_gpu_where_there_is_none_exits_2_with_the_remedy(option, stack_file):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "--gpus all" in cli("score", stack_file, *option, expect=2, env=hidden).stderr
    assert not list(Path().iterdir())


def test_doctor_gives_a_verdict_on_every_runtime(gpu, monkeypatch):
    monkeypatch.delitem(sys.modules, "macs_serving.inference.runtimes.onnxruntime", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    facts = macs_deploy.doctor()
    verdicts = {(r["runtime"], r["device"]): r for r in facts["runtimes"]}
    assert facts["auto"] == "tensorrt float16 on cuda" and len(verdicts) == len(BACKENDS)
    assert verdicts["openvino", "cpu"]["works"] and verdicts["torch", "cpu"]["works"]
    assert "pip install '.[onnxruntime]'" in verdicts["onnxruntime", "cpu"]["reason"]
    assert "works, in int8" in cli("doctor").stdout


def test_outputs_that_a_job_does_not_need_are_not_in_its_compiled_graph(monkeypatch):
    compiled = []
    original = cpu.ov.Core.compile_model
    monkeypatch.setattr(
        cpu.ov.Core, "compile_model", lambda c, m, *a: compiled.append(m) or original(c, m, *a)
    )
    for output in ("probability", "entropy"):
        CpuRunner(open_model().graph("int8"), [output], 1)
    predicting, scoring = ({op.get_type_name() for op in m.get_ops()} for m in compiled)
    assert {"Abs", "AvgPool"} <= scoring - predicting
    assert "DepthToSpace" in predicting - scoring


def test_the_first_call_into_openvino_is_never_shared_between_threads(monkeypatch):
    monkeypatch.setattr(cpu, "_warm", threading.Event())
    runner, events = CpuRunner(open_model().graph("int8"), ["entropy"], 2), []
    monkeypatch.setattr(
        runner, "_infer", lambda _: (events.append("in"), time.sleep(0.05), events.append("out"))
    )
    list(ordered_map(runner, range(3), 3))
    assert events[:2] == ["in", "out"]


def break_runner(monkeypatch, when):
    monkeypatch.setattr(catalogue, "gpu_count", lambda: 0)
    monkeypatch.setattr(engine, "_in_use", {})

    class Wrong(openvino.Runner):
        def __init__(self, request):
            super().__init__(request)
            self.precision = request.choice.precision

        def __call__(self, inputs):
            wrong = when(self.precision, inputs[PIXELS])
            return {k: v * (1 + wrong) for k, v in super().__call__(inputs).items()}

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


def test_auto_does_not_hide_a_bug_by_taking_another_runtime(monkeypatch, stack, copy):
    break_runner(monkeypatch, lambda precision, pixels: pixels.no_such_thing)
    with pytest.raises(AttributeError):
        score(stack, model=copy)


def test_a_named_runtime_that_is_missing_fails_with_the_remedy(monkeypatch, stack, copy):
    monkeypatch.delitem(sys.modules, "macs_serving.inference.runtimes.onnxruntime", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(MacsError, match=r"pip install '.\[onnxruntime\]'"):
        score(stack, model=copy, runtime="onnxruntime")


def test_a_gpu_that_is_not_there_is_an_error(stack):
    with pytest.raises(MacsError, match=r"No NVIDIA GPU|no cuda:99"):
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


@pytest.mark.parametrize("instructions", ["SSE41", "AVX2"])
def test_an_older_processor_gives_the_same_scores(instructions, stack_file):
    capped = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    cli("score", stack_file, "--out", "run", "--patch", 128, "--device", "cpu", env=capped)
    exact = scores_of(score(stack_file, runtime="openvino", precision="float32"))[0]
    assert np.abs(scores_of(open_run("run"))[0] - exact).mean() <= 0.05 * exact.mean()
