"""A thin way to add nodes to an skl2onnx container."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, numpy_helper

from bt_export.errors import ExportError


class Graph:
    """Tensors are their names. Any other input becomes a constant: float32, or int64 unless it is int32 already."""

    def __init__(self, scope: Any, container: Any) -> None:
        self._scope, self._container = scope, container

    def __call__(self, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        return self.outputs(1, operator, *inputs, **attributes)[0]

    def outputs(self, count: int, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> list[str]:
        names = [self._scope.get_unique_variable_name(operator.lower()) for _ in range(count)]
        given = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name, opset = self._scope.get_unique_operator_name(operator), self._container.target_opset
        self._container.add_node(operator, given, names, name=name, op_version=opset, **attributes)
        return names

    def constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        name: str = self._scope.get_unique_variable_name("constant")
        tensor = numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array, name)
        self._container.initializers.append(tensor)
        return name

    def as_float(self, values: str) -> str:
        return self("Cast", values, to=TensorProto.FLOAT)

    def affine(self, values: str, weights: ArrayLike, bias: ArrayLike) -> str:
        """`weights` has one row for each output."""
        return self("Add", self("MatMul", values, np.asarray(weights, float).T), np.asarray(bias, float))

    def normalised(self, values: str) -> str:
        return self("Div", values, self("ReduceSum", values, [1]))

    def from_logits(self, logits: str, columns: int) -> str:
        """Probabilities. One column is the second class's log-odds."""
        return self("Sigmoid", self("Mul", logits, [-1.0, 1.0])) if columns == 1 else self("Softmax", logits, axis=1)


Lowering = Callable[[Graph, Any, str], str]  # from a fitted estimator and its input to its output


def refuse(estimator: object, why: str) -> ExportError:
    return ExportError(f"can't lower {type(estimator).__name__}: {why}")
