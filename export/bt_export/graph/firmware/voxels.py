"""Read slices from the caller's voxels, whatever their type, without a copy of the whole series."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np

from bt_export.graph.firmware.arrays import is_finite, maximum, where
from bt_export.graph.firmware.tracing import Tensor, branch, loop, operator, tensor, vector
from bt_runtime.scans import volume

# An input of ONNX has one type, so there is one for each. All but one are empty.
VOXEL_INPUTS = {f"voxels_{dtype}": dtype for dtype in ("uint8", "uint16", "int16", "float32")}


class Voxels:
    """Its axes are numbered as the runtime's: column, row, slice."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self._buffers = [inputs[name] for name in VOXEL_INPUTS]
        self.shape = reduce(maximum, (one.shape for one in self._buffers))[::-1]
        floats = inputs["voxels_float32"]
        self._background, self._needs_repair = branch(floats.size > 0, lambda: _survey(floats), lambda: (0, False))

    def averager(self, axis: Tensor) -> Callable[[Tensor], Tensor]:
        """Gives the mean of some slices across an axis. Its rows run along the lower of the two other axes."""
        columns, rows, slices = (self.shape[one] for one in range(3))
        outer = where(axis.equals(2), 1, where(axis.equals(1), slices, slices * rows))
        folded, of_slice = vector(outer, self.shape[axis], -1), vector(-1, where(axis.equals(0), rows, columns))

        def mean(indices: Tensor) -> Tensor:
            def read(buffer: Tensor) -> Tensor:
                values = operator("Reshape", buffer, folded)[:, indices].astype(np.float32)
                return self._repaired(values) if buffer.dtype.kind == "f" else values

            values, count = _of_the_filled(self._buffers, read), indices.size
            found = branch(count > 1, lambda: values.sum(1) / count.astype(np.float32), lambda: values)
            return operator("Reshape", found, of_slice)

        return mean

    def _repaired(self, values: Tensor) -> Tensor:
        return branch(self._needs_repair, lambda: where(_is_sound(values), values, self._background), lambda: values)


def _of_the_filled(buffers: Sequence[Tensor], read: Callable[[Tensor], Tensor]) -> Tensor:
    first, *others = buffers
    if not others:
        return read(first)
    return branch(first.size > 0, lambda: read(first), lambda: _of_the_filled(others, read))


def _is_sound(values: Tensor) -> Tensor:
    return abs(values) < volume.FINITE_BELOW


def _survey(floats: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest finite value, which stands for any other; and whether there is any other."""
    slices = floats.shape[0]
    needs_repair = ~_is_sound(loop(slices, lambda index: abs(floats[index]).sum())).all()

    def lowest() -> Tensor:
        found = loop(slices, lambda index: where(_is_sound(floats[index]), floats[index], np.inf).min()).min()
        return where(is_finite(found), found, 0)

    return branch(needs_repair, lowest, lambda: tensor(0, np.float32)), needs_repair
