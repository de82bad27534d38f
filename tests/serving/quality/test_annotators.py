import numpy as np
import pytest
from scipy import ndimage

from macs_core.labels.checks import check_label
from macs_core.labels.evidence import Evidence
from macs_core.labels.lines import line_width
from macs_serving.quality import annotators


@pytest.fixture
def truth(tissue):
    return (tissue[1][0, :256, :256] == 0) * np.uint8(255)


def paint(name, truth, membranes=None, number=1):
    rng = np.random.default_rng(number)
    return annotators.ANNOTATORS[name](truth, membranes, number, rng)


@pytest.mark.parametrize("number", range(5))
def test_a_brush_is_thin_and_unsteady_yet_passes_the_checks(truth, stack, number):
    label, traced_px, _ = paint("brush", truth, number=number)
    assert line_width(label > 0, label >= 0) == pytest.approx(3, abs=0.4)
    assert traced_px == pytest.approx(np.count_nonzero(label) / 3, rel=0.25)
    check_label(label, Evidence(stack[0, :256, :256]))


def test_a_careless_annotator_spoils_one_patch_in_eight(truth):
    spoilt = [(paint("careless", truth, number=n).label != truth).any() for n in range(16)]
    assert sum(spoilt) == 2


def test_one_click_mends_one_false_membrane():
    truth = np.zeros((96, 96), "u1")
    truth[:, 46:51] = 255
    membranes = truth.copy()
    assert paint("clicks", truth, membranes).clicks == 0
    membranes[46:51, :48] = 255
    label, traced_px, clicks = paint("clicks", truth, membranes)
    assert (traced_px, clicks) == (0, 1)
    assert not label[46:51, :36].any() and ndimage.label(label == 0)[1] == 2
