"""However a correction is saved, it is read as it was meant or refused by name."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from helpers import score
from macs_core.labels.encoding import Encoding
from macs_core.labels.evidence import Evidence
from macs_core.labels.reading import Source, read_labels
from macs_core.runs.folder import MARGIN_PX
from macs_core.runs.gathering import gather
from macs_core.volumes import open_volume
from macs_deploy import MacsError
from saving import UNUSUAL, USUAL, painted_part

WAYS = USUAL | UNUSUAL
WHOLE_PATCH = {"one bit", "black membranes, 0 and 1", "additions as 1", "additions in red"}
"""These have no way to say "not painted"."""


def truths(run, membranes):
    return [membranes[patch.box.slices][0] for patch in run.queue]


def save_all(run, membranes, way, seed):
    """Every patch in one way, as one annotator would. Returns the parts that were painted."""
    rng, parts = np.random.default_rng(seed), []
    shutil.rmtree(run.path / "labels")
    (run.path / "labels").mkdir()
    for patch, truth in zip(run.queue, truths(run, membranes), strict=True):
        part = painted_part(truth.shape, rng) | (way in WHOLE_PATCH)
        image = tifffile.imread(run.path / "patches" / f"{patch.stem}.tif")
        proposal = tifffile.imread(run.crop("proposals", patch)) > 0
        WAYS[way](run.path / "labels" / patch.stem, truth, part, proposal, image, rng)
        parts.append(part)
    return parts


def check_way(run, membranes, way, seed):
    parts = save_all(run, membranes, way, seed)
    gathered = gather([run])
    labels = {c.origin.rank: c.label for c in gathered.corrections}
    said = " ".join([*(problem.message for problem in gathered.problems), *gathered.notes])
    for patch, truth, part in zip(run.queue, truths(run, membranes), parts, strict=True):
        if (label := labels.get(patch.rank)) is None:
            assert way in UNUSUAL and f"{patch.stem}." in said, said
            continue
        judged = label != 128
        assert ((label == 255) != truth)[judged].mean() <= 0.02
        if way in USUAL:
            assert (label[truth & part] == 255).mean() > 0.7


@pytest.fixture(scope="module")
def queued(tissue, tmp_path_factory):
    return score(tissue[0], out=tmp_path_factory.mktemp("run"), k=4, patch=256, strategy="top")


@pytest.mark.parametrize("way", WAYS)
def test_a_correction_is_read_as_meant_or_refused_by_name(way, queued, tissue):
    for seed in range(2):
        check_way(queued, tissue[1] == 0, way, seed)


@pytest.mark.parametrize("domain", ["vnc", "isbi2012", "cremi-a", "snemi3d", "fib25"])
def test_the_usual_ways_are_read_on_real_tissue(domain, real_data):
    raw, masks = (
        open_volume(real_data / "domains" / domain / "test" / k) for k in ("raw", "membranes")
    )
    run = score(raw, k=3, patch=256, strategy="random")
    membranes = masks.read(masks.box) > 0
    for seed, way in enumerate(USUAL):
        check_way(run, membranes, way, seed)


@pytest.fixture
def truth(queued, tissue):
    return truths(queued, tissue[1] == 0)[0]


@pytest.fixture
def read(queued):
    """Reads values as a label of the first patch."""
    patch = queued.queue[0]
    grey = queued.context_grey(patch)[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX]

    def read(values, proposal=None, stated=None, **source):
        proposal = (
            tifffile.imread(queued.crop("proposals", patch)) > 0 if proposal is None else proposal
        )
        source = Source(stated and Encoding.parse(stated), **source)
        return read_labels([(np.asarray(values), Evidence(grey, proposal))], source)[0]

    return read


@pytest.mark.parametrize("on_canvas", [False, True])
@pytest.mark.parametrize(
    "encode", [lambda m: m * 255, lambda m: ~m * 255, lambda m: m * 1, lambda m: 2 - m]
)
def test_a_finished_patch_counts_whole(encode, on_canvas, truth, read):
    np.testing.assert_array_equal(read(encode(truth), on_canvas=on_canvas).label, truth * 255)


@pytest.mark.parametrize(
    ("paint", "blank", "on_canvas"),
    [
        (lambda m: m * 255, 128, False),
        (lambda m: m * 255, 0, False),
        (lambda m: 2 - m, 0, True),
        (lambda m: m * 1, 0, False),
        (lambda m: m * 255, 0, True),
    ],
)
def test_the_unpainted_half_of_a_patch_is_not_judged(paint, blank, on_canvas, truth, read):
    values = paint(truth)
    values[128:] = blank
    label = read(values, on_canvas=on_canvas).label
    np.testing.assert_array_equal(label[:128] == 255, truth[:128])
    assert (label[:100] == 0).mean() > 0.3
    assert (label[128:] == 128).all()


@pytest.mark.parametrize("value", [1, 255])
def test_one_stroke_where_nothing_was_proposed_says_nothing_about_the_rest(value, truth, read):
    y, x = np.argwhere(truth[100:, 100:])[0] + 100
    stroke = np.zeros_like(truth)
    stroke[y - 15 : y + 15, x - 15 : x + 15] = True
    label = read((stroke & truth) * value, np.zeros_like(truth), on_canvas=True).label
    np.testing.assert_array_equal(label == 255, stroke & truth)
    assert (label[~stroke] == 128).all()


def test_painted_neurons(queued, tissue, truth, read):
    ids = tissue[1][queued.queue[0].box.slices][0].copy()
    ids[128:] = 0
    label = read(ids).label
    assert (label[129:] == 128).all()
    assert ((label[:110] == 255) == truth[:110]).mean() > 0.95


def test_the_inside_of_one_painted_neuron_is_not_membrane(truth, read):
    cells = ndimage.label(~truth)[0]
    neuron = cells == np.bincount(cells[cells > 0]).argmax()
    label = read(neuron * 11, on_canvas=True).label
    assert (label[neuron] == 0).mean() > 0.95
    assert (label[ndimage.distance_transform_edt(~neuron) > 8] == 128).all()


@pytest.mark.parametrize(("value", "on_canvas"), [(0, False), (2, True), (37, True)])
def test_a_patch_may_lie_inside_one_neuron(value, on_canvas, truth, read):
    assert not read(
        np.full(truth.shape, value), np.zeros_like(truth), on_canvas=on_canvas
    ).label.any()


def test_an_empty_file_for_a_patch_full_of_membranes_is_unpainted(truth, read):
    assert (read(0 * truth).label == 128).all()


def test_a_stated_encoding_wins_and_its_doubts_are_told(truth, read):
    values = np.where(truth, 7, 3)
    np.testing.assert_array_equal(read(values, stated="membrane=7,other=3").label, truth * 255)
    wrong = read(values, stated="membrane=3,other=7")
    np.testing.assert_array_equal(wrong.label, ~truth * 255)
    assert "does not match its image" in wrong.notes[0]
    assert "calls none of them membrane" in read(values, stated="white").problem


@pytest.mark.parametrize("text", ["", "purple", "membrane=1,other=1", "membrane=", "skin=1"])
def test_an_encoding_that_means_nothing_is_refused(text):
    with pytest.raises(MacsError, match="--encoding"):
        Encoding.parse(text)


def test_labels_are_gathered_from_files_and_volumes_but_not_for_rejected_patches(tissue):
    volume, ids = tissue
    run, canvas = score(volume, k=5), np.zeros(volume.shape, "u1")
    masks = truths(run, ids == 0)
    Image.fromarray(masks[0]).save(run.path / "labels/0001.png")
    for i in (1, 2):
        canvas[run.queue[i].box.slices] = 2 - masks[i]
    shutil.move(run.path / "patches/0003.tif", run.path / "rejected")
    tifffile.imwrite(run.crop("proposals", run.queue[3]), masks[3] * np.uint8(255))
    corrections = gather([run], [canvas]).corrections
    assert [c.origin.rank for c in corrections] == [1, 2, 4]
    for correction in corrections:
        patch = run.queue[correction.origin.rank - 1]
        np.testing.assert_array_equal(correction.label, 255 * masks[patch.rank - 1])
        assert np.corrcoef(correction.image.ravel(), volume[patch.box.slices].ravel())[0, 1] > 0.98


def test_a_proposal_that_was_only_opened_and_saved_is_no_label(stack):
    run = score(stack, k=2)
    path = run.crop("proposals", run.queue[0])
    Image.fromarray(tifffile.imread(path)).save(path)
    assert not gather([run]).corrections


def test_every_problem_is_listed_at_once(tissue):
    run = score(tissue[0])
    labels, masks = run.path / "labels", truths(run, tissue[1] == 0)
    tifffile.imwrite(labels / "0001.tif", np.eye(100, dtype="u1"))
    shutil.copy(run.path / "patches/0002.tif", labels)
    Path(labels, "0003.png").write_text("not an image")
    for name in "0004.png", "0004.tif", "0005 copy.tif", "0099.tif":
        Image.fromarray(masks[3]).save(labels / name)
    with pytest.raises(MacsError) as refusal:
        gather([run]).require_usable([])
    for part in (
        "6 labels have",
        "0001.tif has the shape",
        "0002.tif is the EM image itself",
        "0003.png",
        "0004.png are for the same patch",
        "0005 copy.tif belongs to no patch",
        "0099.tif belongs to no patch",
    ):
        assert part in str(refusal.value)
