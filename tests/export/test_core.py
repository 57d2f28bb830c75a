"""How the core of a tumour is labelled and taught, and how lesions are pasted at their own place."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from bt_export.training.augment import lesions
from bt_export.training.augment.marks import box_marks, box_of, core_label, even_marks
from bt_export.training.loss import masks_loss

SIDE = 200
BOX = np.array([0.55, 0.2, 0.75, 0.4])


def brain(lesion_level=None, level=0.4):
    image = cv2.circle(np.zeros((SIDE, SIDE), np.float32), (100, 100), 95, level, -1)
    if lesion_level is not None:
        image[box_marks(BOX, SIDE)[..., 0] > 0] = lesion_level
    return image


@pytest.mark.parametrize(
    ("sequence", "lesion_level", "omits_swelling", "wanted"),
    [
        ("t1c", 0.9, True, 1),
        ("t1c", 0.9, False, np.nan),
        ("t1c", 0.2, True, np.nan),
        ("t1c", 0.2, False, 0),
        ("t1", 0.9, False, 0),
        ("flair", 0.9, True, np.nan),
    ],
)
def test_only_bright_marks_without_swelling_on_contrast_t1_are_a_core(sequence, lesion_level, omits_swelling, wanted):
    np.testing.assert_equal(core_label(brain(lesion_level), box_marks(BOX, SIDE), sequence, omits_swelling), wanted)


def test_a_picture_without_a_box_says_nothing_of_a_core():
    assert np.isnan(core_label(brain(), even_marks(SIDE, 1), "t1c", omits_swelling=True))


@pytest.mark.parametrize(
    ("core", "inside", "beside"), [(1, (1, 1), (0, -1)), (0, (1, -1), (-1, -1)), (np.nan, (1, 0), (-1, -1))]
)
def test_the_mask_and_the_core_are_pushed_only_where_the_marks_know(core, inside, beside):
    marks = torch.zeros(1, 20, 20, 2)
    marks[0, 8:12, 8:12] = 1
    logits = torch.zeros(2, 1, 20, 20, requires_grad=True)
    masks_loss(*logits, SimpleNamespace(marks=marks, cores=torch.tensor([core]))).sum().backward()
    pushed = -logits.grad[:, 0].sign()
    assert (tuple(pushed[:, 9, 9]), tuple(pushed[:, 9, 13]), tuple(pushed[:, 0, 0])) == (inside, beside, (-1, -1))


def test_a_lesion_pasted_in_place_stays_there_and_needs_room_to_show():
    rng, donor, marks = np.random.default_rng(0), brain(0.9), box_marks(BOX, SIDE)
    image, moved = lesions.paste_in_place(rng, brain(), donor, marks, elsewhere=False, is_skull_base=False)
    assert box_of(moved).reshape(2, 2).mean(axis=0) == pytest.approx((0.65, 0.3), abs=0.01)
    assert image[60, 130] > 0.8
    assert lesions.paste_in_place(rng, brain(), donor, marks, elsewhere=False, is_skull_base=True) is None
    assert lesions.paste_in_place(rng, brain(level=0.9), donor, marks, elsewhere=False, is_skull_base=False) is None


def test_a_lesion_that_white_would_swallow_is_not_pasted():
    rng, marks = np.random.default_rng(0), box_marks(BOX, SIDE)
    dim, white = (
        [lesions.paste(rng, brain(level=level), brain(0.9), marks, False, False, 0.07) for _ in range(10)]
        for level in (0.4, 0.97)
    )
    assert any(dim)
    assert not any(white)


def test_slices_are_alike_by_their_anatomy_and_not_their_brightness():
    narrow = cv2.ellipse(np.zeros((SIDE, SIDE), np.float32), ((100, 100), (90, 190), 0), 0.4, -1)
    code, brighter, other = map(lesions.likeness_code, (brain(), brain(level=0.8), narrow))
    assert code @ brighter > 0.99 > 0.55 > code @ other


def test_a_shaded_brain_can_host_a_lesion_and_a_neck_cannot():
    shaded = brain() * np.linspace(1.6, 0.5, SIDE, dtype=np.float32)[:, None]
    tissues = cv2.resize(np.random.default_rng(0).uniform(0.2, 2, (40, 40)).astype(np.float32), (SIDE, SIDE))
    assert lesions.has_brain_at_back(shaded)
    assert not lesions.has_brain_at_back(brain() * tissues)
