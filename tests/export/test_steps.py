"""Each image step against the library that defines it: on real slices if BT_DATA is set, and always on phantoms."""

import cv2
import numpy as np
import pytest
import pywt
import torch
from scipy import ndimage
from skimage import feature, filters

from bt_export.fuse import fitted_images
from bt_export.networks.layers import SprElu
from bt_export.steps import enhancement, maps, texture, views
from bt_runtime.filters import adaptive_median, canny, sharpen, smooth
from tests.helpers import head

SIDE = 224


@pytest.fixture(scope="module", params=["phantoms", "real"])
def slices(request):
    if request.param == "phantoms":
        return fitted_images([head(1), head(2, False)], SIDE)
    folder = request.getfixturevalue("real_data") / "nickparvar/Training"
    return fitted_images([min(kind.iterdir()) for kind in sorted(folder.iterdir())], SIDE)


def through(step, slices, scale=1):
    """In grey levels, unless the step takes them as they are."""
    return step(torch.from_numpy(slices)[:, None].float() / scale).squeeze(1).numpy() * scale


def test_amplify_is_within_a_tenth_of_a_grey_level_of_opencv(slices):
    for image, found in zip(
        slices.astype(float), through(enhancement.Amplify((SIDE, SIDE), (15, 30, 60), 1.5), slices, 255), strict=True
    ):
        expected = np.mean([image + 1.5 * (image - cv2.GaussianBlur(image, (0, 0), s)) for s in (15, 30, 60)], axis=0)
        assert abs(found - expected.clip(0, 255)).max() < 0.1


def test_gamma_min_max_and_closing_are_within_a_thousandth_of_a_grey_level(slices):
    dim = slices // 2 + 9
    for step, given, oracle in (
        (enhancement.Gamma(1.65), slices, lambda x: cv2.pow(x / 255, 1.65) * 255),
        (enhancement.MinMax(), dim, lambda x: cv2.normalize(x, None, 0, 255, cv2.NORM_MINMAX)),
        (enhancement.Closing(), slices, lambda x: cv2.morphologyEx(x, cv2.MORPH_CLOSE, np.ones((3, 3)))),
    ):
        assert abs(through(step, given, 255) - [oracle(image.astype(float)) for image in given]).max() < 1e-3


def test_hog_is_within_a_thousandth_of_a_grey_level_of_scikit_image(slices):
    expected = [feature.hog(image.astype(float), 9, (8, 8), visualize=True)[1] for image in slices]
    assert abs(through(maps.Hog(), slices) * maps.HOG_UNIT - expected).max() < 1e-3


def test_lbp_equals_scikit_image_but_for_its_rounding_of_ties(slices):
    """It interpolates in floats, so a diagonal point that equals the centre may fall just below it."""
    found = (through(maps.Lbp(), slices) * 255).round().astype(int)
    expected = np.array([feature.local_binary_pattern(image, 8, 1) for image in slices], int)
    assert not ((found ^ expected) & 0b01010101).any()
    assert not (expected & ~found).any()
    assert (found != expected).mean() < 0.03


def test_gabor_is_within_a_thousandth_of_a_grey_level_of_scikit_image(slices):
    bank = [(frequency, angle) for frequency in maps.GABOR_FREQUENCIES for angle in maps.GABOR_ANGLES]
    expected = [
        np.abs([filters.gabor(x, *one, mode="constant")[0] for one in bank]).max(0) for x in slices.astype(float)
    ]
    assert abs(through(maps.Gabor(), slices) * maps.GABOR_UNIT - expected).max() < 1e-3


def test_the_wavelet_map_is_within_a_thousandth_of_a_grey_level_of_pywavelets(slices):
    expected = np.linalg.norm(pywt.dwt2(slices.astype(float), "haar")[1], axis=0).repeat(2, 1).repeat(2, 2)
    assert abs(through(maps.Wavelet(), slices) * maps.WAVELET_UNIT - expected).max() < 1e-3


def test_glcm_statistics_are_within_a_ten_thousandth_of_scikit_image(slices):
    for image, found in zip(slices, through(texture.Glcm(), slices / 255), strict=True):
        matrix = feature.graycomatrix(np.minimum(image / 255 * 8, 7).astype(np.uint8), [1], [0], 8, normed=True)
        p, d = matrix[..., 0, 0], abs(np.subtract(*np.indices((8, 8))))
        names = {"inverse difference moment": "homogeneity", "energy": "ASM"}
        expected = {
            "homogeneity": (p / (1 + d)).sum(),
            "normalised inverse difference moment": (p / (1 + d**2 / 64)).sum(),
            "difference variance": np.cov(d.ravel(), aweights=p.ravel(), bias=True),
            "maximum probability": p.max(),
        }
        for name, value in zip(texture.STATISTICS, found, strict=True):
            wanted = expected[name] if name in expected else feature.graycoprops(matrix, names.get(name, name)).item()
            assert value == pytest.approx(wanted, abs=1e-4), name


def test_views_are_within_a_fifth_of_a_grey_level_of_opencv_on_average(slices):
    found = views.Views((SIDE, SIDE))(torch.from_numpy(slices).float()).unflatten(0, (len(slices), -1)).numpy()
    assert np.array_equal(found[:, 0], slices)
    for (degrees, gain), view in zip(views.VIEWS, found[-1], strict=True):
        matrix = cv2.getRotationMatrix2D(((SIDE - 1) / 2,) * 2, degrees, 1)
        expected = (cv2.warpAffine(slices[-1].astype(np.float32), matrix, (SIDE, SIDE)) * gain).clip(0, 255).round()
        assert abs(view - expected).mean() < 0.2


def test_the_adaptive_median_equals_its_definition(slices):
    def defined(values):
        window = values.reshape(5, 5)
        for part in (window[1:4, 1:4], window):
            if part.min() < np.median(part) < part.max():
                return window[2, 2] if part.min() < window[2, 2] < part.max() else np.median(part)
        return np.median(window)

    image = slices[0, 20:90, 20:90].copy()
    image.flat[::7], image.flat[::11] = 0, 255
    assert np.array_equal(adaptive_median(image), ndimage.generic_filter(image, defined, 5, mode="nearest"))
    assert not np.array_equal(adaptive_median(image), cv2.medianBlur(image, 3))


def test_95_percent_of_canny_edges_lie_within_a_pixel_of_scikit_images(slices):
    for image in slices:
        blurred = ndimage.gaussian_filter(image.astype(float), 2**0.5)
        largest = np.hypot(ndimage.sobel(blurred, 0), ndimage.sobel(blurred, 1)).max()
        ours, theirs = canny(image) > 0, feature.canny(image.astype(float), 2**0.5, 0.05 * largest, 0.15 * largest)
        for one, other in ((ours, theirs), (theirs, ours)):
            assert ndimage.binary_dilation(other, np.ones((3, 3)))[one].mean() > 0.95


def test_smoothing_and_sharpening_are_within_two_grey_levels_of_scikit_image(slices):
    for image in slices:
        assert abs(smooth(image) - filters.gaussian(image, 1, mode="mirror") * 255).max() < 2
        assert abs(sharpen(image) - filters.unsharp_mask(image, 1, 0.8) * 255)[4:-4, 4:-4].max() < 2


def test_spr_elu():
    activation = SprElu(2)
    activation.a.data = torch.tensor([0.5, -3.0])
    assert activation(torch.tensor([[-1.0, -1.0], [3.0, 3.0]])).tolist() == [[-0.25, 0], [3, 2.25]]
