"""Change what an example shows, and its labels with it, so that no look of a collection predicts the answer."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from bt_export.recipes.tables import Augmentation
from bt_export.training.augment import contrast, lesions, mimics
from bt_export.training.augment.effects import Image
from bt_export.training.augment.marks import box_of
from bt_export.training.examples import Example

_CONTROL_SHARE = 0.4  # of pastes and paintings
_ABOVE_EYES_MM = (8, 85)  # below the top of the head: here the brain fills the skull's outline
_PASTING_MM = (12, 135)  # the same: from the top of the brain into the cerebellum
_STROKE_SHARE = 0.3  # of the mimics
BRIGHT_PLAQUES = ("t2", "flair")  # in these, a small lesion passes for a plaque
_BRIGHT_PLAQUES_WEIGHT = 2.5  # and mimics are added this much more often
_SMALLEST, _SMALLEST_AMONG_PLAQUES = 0.07, 0.12  # pasted lesions, in sides of the image
_IN_PLACE_SHARE = 0.5  # of the pastes into T1 slabs with contrast agent, real or simulated
_LIKE_DONORS, _LEAST_LIKENESS = 30, 0.55


class Editor:
    """`example` gives an example by its number. `boxed` numbers the slices with boxes, and `masked` the slabs."""

    def __init__(
        self,
        settings: Augmentation,
        background: int | None,
        example: Callable[[int], Example],
        boxed: NDArray[np.int64],
        masked: dict[str, NDArray[np.int64]],
    ) -> None:
        self._settings, self._background, self._example = settings, background, example
        self._boxed, self._masked = boxed, masked

    def edited(self, rng: Generator, example: Example) -> Example:
        """The example, perhaps with another contrast, a lesion more or less, a mimic, or no skull."""
        has_donors = len(self._boxed) or any(map(len, self._masked.values()))
        if self._background is None or not has_donors:
            return example
        if example.holds_brain == 0:
            return self._varied_outlier(rng, example)
        settings = self._settings
        is_clear = example.allowed[self._background] and example.allowed.sum() == 1
        is_high = _ABOVE_EYES_MM[0] < example.below_top_mm < _ABOVE_EYES_MM[1]
        mimics_share = settings.mimics * (_BRIGHT_PLAQUES_WEIGHT if example.sequence in BRIGHT_PLAQUES else 1)
        if is_high and example.sequence and rng.random() < mimics_share:
            example = self._with_mimic(rng, example, is_clear)
        if is_clear:
            is_t1_slab = example.is_from_volume and example.sequence in ("t1", "t1c")
            example = self._restyled(rng, example)
            if _can_host(example) and rng.random() < settings.paste_lesion / (1 - _CONTROL_SHARE):
                is_in_place = is_t1_slab and example.sequence != "t1" and rng.random() < _IN_PLACE_SHARE
                example = self._pasted_in_place(rng, example) if is_in_place else self._pasted(rng, example)
        elif not example.is_from_volume and rng.random() < settings.paint_out / (1 - _CONTROL_SHARE):
            example = self._painted_out(rng, example)
        if not is_clear and rng.random() < settings.remap:
            example = example._replace(canvas=contrast.remapped(rng, example.canvas))
        if is_high and rng.random() < settings.strip_skull:
            example = self._stripped(rng, example)
        return example

    def _varied_outlier(self, rng: Generator, example: Example) -> Example:
        """There are few scans of other organs, so each is shown in any direction and with any contrast."""
        canvas = np.ascontiguousarray(np.rot90(example.canvas, int(rng.integers(4)) if rng.random() < 0.5 else 0))
        if rng.random() < 2 * self._settings.remap:
            canvas = contrast.remapped(rng, canvas) if rng.random() < 0.6 else contrast.reweighted(rng, canvas)
        return example._replace(canvas=canvas)

    def _with_mimic(self, rng: Generator, example: Example, is_clear: bool) -> Example:
        add = mimics.add_old_stroke if is_clear and rng.random() < _STROKE_SHARE else mimics.add_plaques
        return example._replace(canvas=add(rng, example.canvas, example.sequence))

    def _restyled(self, rng: Generator, example: Example) -> Example:
        """Plain T1 gets the look of contrast agent, which few heads without a lesion have."""
        chance = self._settings.restyle * (1 if example.is_from_volume else 0.5)
        if example.sequence in ("t1", "") and rng.random() < chance:
            return example._replace(canvas=contrast.restyle(rng, example.canvas), sequence="")
        if rng.random() < self._settings.remap:
            return example._replace(canvas=contrast.remapped(rng, example.canvas))
        return example

    def _pasted(self, rng: Generator, example: Example) -> Example:
        """The lesion comes from the host's sequence. Boxed slices are mostly contrast T1, and serve for T1 too."""
        donors = self._masked.get(example.sequence, self._boxed[:0])
        takes_boxed = example.sequence == "" or (example.sequence in ("t1", "t1c") and rng.random() < 0.6)
        if len(self._boxed) and (takes_boxed or not len(donors)):
            donors = self._boxed
        if not len(donors):
            return example
        donor, is_control = self._example(int(rng.choice(donors))), rng.random() < _CONTROL_SHARE
        smallest = _SMALLEST_AMONG_PLAQUES if example.sequence in BRIGHT_PLAQUES else _SMALLEST
        pasted = lesions.paste(
            rng, example.canvas, donor.canvas, donor.marks, is_control, _is_skull_base(example), smallest
        )
        return _with_patch(example, donor, pasted, is_control, ~example.allowed)

    def _pasted_in_place(self, rng: Generator, example: Example) -> Example:
        """Some types are known only from pictures. This shows them in series too, at their own place."""
        rows, codes = self._contrast_donors
        likeness = codes @ lesions.likeness_code(example.canvas) if len(rows) else np.zeros(0)
        alike = [index for index in np.argsort(-likeness)[:_LIKE_DONORS] if likeness[index] >= _LEAST_LIKENESS]
        if not alike:
            return example
        donor, is_control = self._example(rows[rng.choice(alike)]), rng.random() < _CONTROL_SHARE
        pasted = lesions.paste_in_place(
            rng, example.canvas, donor.canvas, donor.marks, is_control, _is_skull_base(example)
        )
        return _with_patch(example, donor, pasted, is_control, donor.allowed)

    @cached_property
    def _contrast_donors(self) -> tuple[list[int], Image]:
        """The boxed slices whose lesion takes up contrast agent, and the `likeness_code` of each."""
        examples = ((row, self._example(row)) for row in self._boxed.tolist())
        codes = {row: lesions.likeness_code(one.canvas) for row, one in examples if one.core == 1}
        return list(codes), np.array(list(codes.values()))

    def _painted_out(self, rng: Generator, example: Example) -> Example:
        box, is_control = box_of(example.marks), rng.random() < _CONTROL_SHARE
        painted = None if np.isnan(box[0]) else lesions.paint_out(rng, example.canvas, box, is_control)
        if painted is None:
            return example
        if is_control:
            return example._replace(canvas=painted)
        healthy = np.arange(len(example.allowed)) == self._background
        return example._replace(canvas=painted, marks=np.zeros_like(example.marks), allowed=healthy)

    def _stripped(self, rng: Generator, example: Example) -> Example:
        stripped = mimics.strip_skull(rng, example.canvas)
        if stripped is None:
            return example
        canvas, kept = stripped
        marks = example.marks * kept[..., None]
        if marks[..., 0].sum() < 0.6 * example.marks[..., 0].sum():
            return example
        return example._replace(canvas=canvas, marks=marks)


def _can_host(example: Example) -> bool:
    """Heads and their guessed spacings differ, so at one depth some show the cerebellum and others the neck."""
    if example.holds_brain != 1 or example.below_top_mm < _PASTING_MM[0] or example.below_top_mm > _PASTING_MM[1]:
        return False
    return not _is_skull_base(example) or lesions.has_brain_at_back(example.canvas)


def _is_skull_base(example: Example) -> bool:
    return example.below_top_mm > _ABOVE_EYES_MM[1]


def _with_patch(
    host: Example, donor: Example, pasted: tuple[Image, Image] | None, is_control: bool, allowed: NDArray[np.bool_]
) -> Example:
    if pasted is None:
        return host
    canvas, marks = pasted
    if is_control:
        return host._replace(canvas=canvas)
    sequence = host.sequence if host.sequence == donor.sequence else ""
    return host._replace(canvas=canvas, marks=marks, allowed=allowed, sequence=sequence, core=donor.core)
