"""NumPy's functions, for tensors of a graph."""

from typing import TypeVar

import numpy as np

from bt_export.graph.firmware.tracing import Tensor, Value, operator, operator_with_outputs, promoted, tensor, vector

_Record = TypeVar("_Record", bound=tuple[Tensor, ...])


def where(condition: Tensor, if_so: Value, if_not: Value) -> Tensor:
    first, second = promoted(if_so, if_not)
    return operator("Where", condition, first, second, dtype=first.dtype)


def either(condition: Tensor, if_so: _Record, if_not: _Record) -> _Record:
    """One of two named tuples. Both are computed, but onnxruntime opens a file more slowly for each nested branch."""
    return type(if_so)(*(where(condition, *pair) for pair in zip(if_so, if_not, strict=True)))


def minimum(first: Value, second: Value) -> Tensor:
    return operator("Min", *promoted(first, second))


def maximum(first: Value, second: Value) -> Tensor:
    return operator("Max", *promoted(first, second))


def clip(values: Tensor, least: Value, most: Value) -> Tensor:
    """The bounds are scalars, and take the type of the values."""
    return operator("Clip", values, tensor(least, values.dtype), tensor(most, values.dtype))


def floor(values: Tensor) -> Tensor:
    return operator("Floor", values)


def ceil(values: Tensor) -> Tensor:
    return operator("Ceil", values)


def rounded(values: Tensor, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    return operator("Round", values * 10**decimals) / 10**decimals if decimals else operator("Round", values)


def whole(values: Tensor) -> Tensor:
    """As `int` does."""
    return values.astype(np.int64)


def sqrt(values: Tensor) -> Tensor:
    return operator("Sqrt", values)


def is_finite(values: Tensor) -> Tensor:
    return abs(values) < np.inf


def arange(stop: Value) -> Tensor:
    return operator("Range", 0, stop, 1)


def full(length: Value, value: Value) -> Tensor:
    return operator("Expand", value, vector(length))


def concatenate(*parts: Value, axis: int = 0) -> Tensor:
    return operator("Concat", *promoted(*parts), axis=axis)


def diff(values: Tensor) -> Tensor:
    return values[1:] - values[:-1]


def flatnonzero(flags: Tensor) -> Tensor:
    return operator("NonZero", flags.reshape(-1), dtype=np.int64).reshape(-1)


def highest(values: Tensor, initial: Value = 0) -> Tensor:
    """The maximum of a vector that may be empty."""
    return concatenate(values, vector(initial)).max()


def largest(values: Tensor, count: Value) -> Tensor:
    """The largest along the last axis, falling."""
    return operator_with_outputs("TopK", [values, vector(count)], [values.dtype, np.int64])[0]


def smallest(values: Tensor, count: Value) -> Tensor:
    """The smallest along the last axis, rising."""
    return operator_with_outputs("TopK", [values, vector(count)], [values.dtype, np.int64], largest=0)[0]


def argsort(values: Tensor) -> Tensor:
    return operator_with_outputs("TopK", [values, values.shape], [values.dtype, np.int64], largest=0)[1]


def scattered(into: Tensor, places: Tensor, values: Tensor, reduction: str = "none") -> Tensor:
    """A vector with these places replaced, or combined with the values by "add" or "min"."""
    return operator("ScatterElements", into, places, values, reduction=reduction)


def padded(images: Tensor, width: int, mode: str = "constant") -> Tensor:
    """Along the last two axes, with zeros or with the "edge"."""
    return operator("Pad", images, [width] * 4, None, [-2, -1], mode=mode)
