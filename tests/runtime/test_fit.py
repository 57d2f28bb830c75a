import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from bt_runtime.fit import fit
from bt_runtime.preprocess import Stack, into_slabs
from tests.helpers import head


@given(st.floats(1e-3, 1e4), st.floats(-50, 50))
def test_rescaling_changes_nothing(slope, offset):
    clean, crop = fit(head(), 160)
    image, other = fit((head() + np.float64(offset)) * slope, 160)
    assert vars_of(other) == pytest.approx(vars_of(crop), abs=0.2)
    assert np.abs(image.astype(int) - clean).mean() < 0.5


@pytest.mark.parametrize("seed", range(6))
def test_whole_number_rescaling_changes_no_byte(seed):
    clean = head(seed)
    for pixels in (
        clean.astype(np.int16) * 16 - 2048,
        ~(4095 - clean.astype(np.uint16)),
        clean.astype(np.uint32) * 70001,
    ):
        assert np.array_equal(fit(pixels, 160)[0], fit(clean, 160)[0])


def vars_of(crop):
    return [crop.left, crop.top, crop.width, crop.height]


@pytest.mark.parametrize("scale", [0.75, 3, 12])
def test_margins_and_resolution_change_little(scale):
    clean = fit(head(), 160)[0]
    changed = cv2.resize(np.pad(head(), ((10, 90), (120, 0))), None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    assert np.corrcoef(fit(changed, 160)[0].ravel(), clean.ravel())[0, 1] > 0.97


def test_proportions_are_true():
    disc = cv2.ellipse(np.zeros((100, 400), np.uint8), (200, 50), (160, 40), 0, 0, 360, 200, -1)
    inside = fit(disc, 160, aspect=4)[0] > 100
    assert inside.any(axis=0).sum() == pytest.approx(inside.any(axis=1).sum(), abs=4)


@given(
    arrays(st.sampled_from([np.uint8, np.int16, np.uint32, bool]), array_shapes(min_dims=2, max_dims=2, max_side=40))
)
def test_any_pixels_fit_or_are_blank(pixels):
    fitted = fit(pixels, 32)
    assert fitted is None or (fitted[0].shape, fitted[0].dtype, bool(pixels.min() < pixels.max())) == (
        (32, 32),
        np.uint8,
        True,
    )


@given(
    st.sampled_from([np.uint8, np.int16, np.int32, np.float32, np.float64]),
    st.permutations(range(3)),
    st.sets(st.integers(0, 2)),
)
def test_a_slab_is_the_mean_of_its_slices_however_they_lie_in_memory(kind, axes, flipped):
    stored = (np.random.default_rng(0).random((7, 8, 9)) * 255).astype(kind)
    slices = np.flip(stored, tuple(flipped)).transpose(axes)
    slabs = into_slabs(Stack(slices, positions_mm=tuple(range(len(slices)))))
    for members, pixels in zip(slabs.members, slabs.pixels, strict=True):
        assert np.array_equal(pixels, slices[members].mean(axis=0, dtype=np.float32))
