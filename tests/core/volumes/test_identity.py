"""Work is reused only if all that decides its result is the same."""

import errno
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

import macs_deploy
from helpers import cli, places, save_sections, save_store, score
from macs_core.models.folder import open_model
from macs_core.volumes import open_volume, stores
from macs_deploy import MacsError
from macs_serving.inference import task as inference
from macs_serving.scoring.store import ScoreSink
from test_formats import linked, ome_zarr, virtual


def edit_json(path, change):
    fields = json.loads(Path(path).read_text())
    change(fields)
    Path(path).write_text(json.dumps(fields))


def rescale_ome(stack):
    scale = lambda f: f["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]  # noqa: E731
    edit_json(
        "v.zarr/.zattrs", lambda fields: scale(fields).update(scale=[1, 1, 0.04, 0.002, 0.002])
    )


def rewrite(file, name):
    def change(stack):
        with h5py.File(f"new-{file}", "w") as opened:
            opened[name] = 255 - (stack if "raw" in name else stack[0])
        Path(f"new-{file}").replace(file)

    return change


CHANGES = {
    "the metadata of a group": (ome_zarr, rescale_ome),
    "one chunk": (
        lambda v: save_store("v.zarr", v, "zarr", [1, 32, 32]),
        lambda v: shutil.copy("v.zarr/0.0.0", "v.zarr/4.3.3"),
    ),
    "a linked file": (linked, rewrite("v.h5", "volumes/raw")),
    "a virtual source": (virtual, rewrite("s3.h5", "data")),
    "one section": (
        lambda v: save_sections(Path("v"), v),
        lambda v: save_sections(Path("v"), v[4:]),
    ),
}


@pytest.mark.parametrize("what", CHANGES)
def test_an_old_map_does_not_pass_for_that_of_a_changed_volume(what, stack):
    save, change = CHANGES[what]
    name = save(stack)
    assert "coverage" in macs_deploy.predict(name, "map.tif")
    assert "coverage" not in macs_deploy.predict(name, "map.tif")  # Nothing was left to do.
    change(stack)
    with pytest.raises(MacsError, match="already exists"):
        macs_deploy.predict(name, "map.tif")


def test_a_corrected_manifest_is_another_model(stack_file):
    shutil.copytree(open_model().path, "m")
    score(stack_file, model="m", out="run", pixel_size=4)
    edit_json("m/model.json", lambda f: f.update(pixel_size_nm=16, pixel_size_range_nm=[12, 20]))
    with pytest.raises(MacsError, match="already exists"):
        score(stack_file, model="m", out="run", pixel_size=4)


@pytest.mark.parametrize("replaced", ["v.tif", "mask.tif"])
@pytest.mark.parametrize("command", [macs_deploy.predict, macs_deploy.score])
def test_an_input_that_is_replaced_during_a_job_gives_no_output(
    command, replaced, stack, monkeypatch
):
    for name in "v.tif", "mask.tif", "new.tif":
        tifffile.imwrite(
            name, stack[::-1] if name == "new.tif" else stack, photometric="minisblack"
        )
    infer = inference.infer

    def replacing(plan, runner, box, raw):
        if box.z.start == 2:
            Path("new.tif").replace(replaced)
        return infer(plan, runner, box, raw)

    monkeypatch.setattr(inference, "infer", replacing)
    with pytest.raises(MacsError, match=f"{replaced} changed while"):
        command("v.tif", out="out.zarr", mask="mask.tif")
    assert not list(Path().glob("out*"))


def test_a_worker_knows_a_store_without_listing_its_chunks(stack, monkeypatch):
    first = open_volume(save_store("v.zarr", stack, "zarr", [1, 64, 64])).quick_identity
    monkeypatch.setattr(stores, "files_below", None)
    assert open_volume("v.zarr").quick_identity == first


def test_another_array_of_one_shape_is_not_the_excluded_volume(stack):
    other = np.ascontiguousarray(stack[::-1, ::-1])
    assert places(score(other, exclude=score(stack, k=20))) == places(score(other))


def test_exclusion_follows_a_volume_that_was_moved_and_converted(stack, stack_file):
    first = score(stack_file, k=8)
    second = score(save_store("v.zarr", stack.astype("u2") * 9), k=8, exclude=first)
    assert all(not (a.box & b.box).size for a in first.queue for b in second.queue)


@pytest.mark.parametrize(
    ("code", "message"), [(errno.ENOSPC, "Cannot write"), (errno.EMFILE, "has stopped")]
)
def test_a_failure_of_the_machine_never_seals_a_batch(
    code, message, stack, stack_file, monkeypatch
):
    def fail(*_):
        raise OSError(code, "The machine failed")

    with monkeypatch.context() as patch:
        patch.setattr(ScoreSink, "put", fail)
        with pytest.raises(MacsError, match=message):
            score([stack_file, stack[:2]], out="run")
    assert len(score([stack_file, stack[:2]], out="run").record.volumes) == 2


def test_the_output_may_be_the_current_folder(stack_file):
    cli("score", stack_file, "--out", ".", "-k", 2)
    assert macs_deploy.info(".")["patches"] == 2
