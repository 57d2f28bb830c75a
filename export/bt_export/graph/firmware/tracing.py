"""Write an ONNX graph as NumPy code, with branches and loops. Torch's exporter needs to know too many of the shapes.

Arithmetic promotes its types as NumPy does, so the same expression rounds in the same way as the runtime's.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar, cast

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import compose, helper, numpy_helper

from bt_export.graph.compose import standard_model

Value = Any  # a `Tensor`, or what NumPy can make an array of
Signature = Mapping[str, tuple[DTypeLike, Sequence[int | str]]]  # by name, a type and a shape
_Result = TypeVar("_Result")  # a tensor, or a tuple of them, which may be a named one
_END = np.iinfo(np.int64).max


@dataclass
class _Scope:
    """The graph, or the body of a branch or a loop, that is being written."""

    numbers: Iterator[int] = field(default_factory=count)
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    stored: list[onnx.TensorProto] = field(default_factory=list)
    constants: dict[object, "Tensor"] = field(default_factory=dict)
    computed: dict[bytes, list["Tensor"]] = field(default_factory=dict)


_SCOPE: ContextVar[_Scope] = ContextVar("scope")


def _binary(kind: str, result: DTypeLike | None = None, swap: bool = False) -> Callable[["Tensor", Value], "Tensor"]:
    def method(self: "Tensor", other: Value) -> "Tensor":
        return operator(kind, *promoted(*((other, self) if swap else (self, other))), dtype=result)

    return method


class Tensor:
    """A value that the graph computes."""

    __array_ufunc__ = None  # with an array on the left, NumPy leaves the operator to this class

    def __init__(self, dtype: DTypeLike, name: str | None = None) -> None:
        self.dtype = np.dtype(dtype)
        self.name = name or f"t{next(_SCOPE.get().numbers)}"

    __add__, __radd__ = _binary("Add"), _binary("Add", swap=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swap=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swap=True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", swap=True)
    __floordiv__, __mod__ = _binary("Div"), _binary("Mod")  # of whole numbers from 0
    __lt__, __le__ = _binary("Less", bool), _binary("LessOrEqual", bool)
    __gt__, __ge__ = _binary("Greater", bool), _binary("GreaterOrEqual", bool)
    __and__, __or__ = _binary("And"), _binary("Or")
    equals = _binary("Equal", bool)

    def __truediv__(self, other: Value) -> "Tensor":
        return operator("Div", *promoted(self, other, 1.0)[:2])

    def __rtruediv__(self, other: Value) -> "Tensor":
        return operator("Div", *promoted(other, self, 1.0)[:2])

    def __neg__(self) -> "Tensor":
        return operator("Neg", self)

    def __abs__(self) -> "Tensor":
        return operator("Abs", self)

    def __invert__(self) -> "Tensor":
        return operator("Not", self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value until the graph runs; use `branch` or `where`")

    def __iter__(self) -> Iterator["Tensor"]:
        raise TypeError("a tensor has no length until the graph runs; use `loop`")

    def __getitem__(self, key: Any) -> "Tensor":
        """As in NumPy, except that each array of indices acts on its own axis."""
        keys = key if isinstance(key, tuple) else (key,)
        found = self
        for place, one in reversed(list(enumerate(keys))):
            axis = sum(earlier is not None for earlier in keys[:place])
            if one is None:
                found = operator("Unsqueeze", found, [axis])
            elif isinstance(one, slice):
                found = found._sliced(one, axis)
            else:
                found = operator("Compress" if tensor(one).dtype == bool else "Gather", found, one, axis=axis)
        return found

    def _sliced(self, span: slice, axis: int) -> "Tensor":
        if span.start is None and span.stop is None and span.step is None:
            return self
        step = span.step or 1
        first, last = (0, _END) if step > 0 else (-1, -_END)
        start, stop = first if span.start is None else span.start, last if span.stop is None else span.stop
        return operator("Slice", self, vector(start), vector(stop), [axis], [step])

    @property
    def shape(self) -> "Tensor":
        return operator("Shape", self, dtype=np.int64)

    @property
    def size(self) -> "Tensor":
        return operator("Size", self, dtype=np.int64)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        return self if self.dtype == dtype else operator("Cast", self, dtype=dtype, to=_onnx_type(dtype))

    def reshape(self, *sides: Value) -> "Tensor":
        return operator("Reshape", self, vector(*sides), allowzero=1)

    def transpose(self, *axes: int) -> "Tensor":
        return operator("Transpose", self, perm=axes or (1, 0))

    def sum(self, *axes: int) -> "Tensor":
        return self._counted()._reduced("ReduceSum", axes)

    def max(self, *axes: int) -> "Tensor":
        return self._reduced("ReduceMax", axes)

    def min(self, *axes: int) -> "Tensor":
        return self._reduced("ReduceMin", axes)

    def any(self) -> "Tensor":
        return self.sum() > 0

    def all(self) -> "Tensor":
        return ~(~self).any()

    def argmax(self) -> "Tensor":
        """Of a vector; the first of equals."""
        return operator("ArgMax", self.astype(np.float64), dtype=np.int64, keepdims=0)

    def cumsum(self) -> "Tensor":
        return operator("CumSum", self._counted(), 0)

    def _counted(self) -> "Tensor":
        return self.astype(np.int64) if self.dtype == bool else self

    def _reduced(self, kind: str, axes: Sequence[int]) -> "Tensor":
        return operator(kind, self, *([axes] if axes else []), keepdims=0)


def tensor(value: Value, dtype: DTypeLike | None = None) -> Tensor:
    """Anything else becomes a constant."""
    if isinstance(value, Tensor):
        return value if dtype is None else value.astype(dtype)
    array, scope = np.asarray(value, dtype), _SCOPE.get()
    key = array.dtype, array.shape, array.tobytes()
    if key not in scope.constants:
        scope.constants[key] = Tensor(array.dtype)
        scope.stored.append(numpy_helper.from_array(array, scope.constants[key].name))
    return scope.constants[key]


def promoted(*values: Value) -> list[Tensor]:
    """All of one type."""
    return [tensor(one, _common_type(values)) for one in values]


def _common_type(values: Sequence[Value]) -> np.dtype[Any]:
    kinds = (one.dtype if isinstance(one, Tensor) else one if np.isscalar(one) else np.asarray(one) for one in values)
    return np.result_type(*kinds)


def vector(*scalars: Value) -> Tensor:
    if not any(isinstance(one, Tensor) for one in scalars):
        return tensor(scalars)
    dtype = _common_type(scalars)
    items = [one.astype(dtype)[None] if isinstance(one, Tensor) else tensor([one], dtype) for one in scalars]
    return items[0] if len(items) == 1 else operator("Concat", *items, axis=0)


def operator(kind: str, *inputs: Value, dtype: DTypeLike | None = None, **attributes: Any) -> Tensor:
    """One ONNX operator. Its result has the type of its first input, unless another is given."""
    return operator_with_outputs(kind, inputs, [dtype or tensor(inputs[0]).dtype], **attributes)[0]


def operator_with_outputs(
    kind: str, inputs: Sequence[Value], dtypes: Sequence[DTypeLike], **attributes: Any
) -> list[Tensor]:
    """None stands for an input that is left out. What this scope has computed already is not computed again."""
    scope = _SCOPE.get()
    node = helper.make_node(kind, ["" if one is None else tensor(one).name for one in inputs], [], **attributes)
    if (key := node.SerializeToString()) not in scope.computed:
        scope.computed[key] = [Tensor(one) for one in dtypes]
        node.output.extend(one.name for one in scope.computed[key])
        scope.nodes.append(node)
    return scope.computed[key]


def branch(condition: Tensor, if_so: Callable[[], _Result], if_not: Callable[[], Any]) -> _Result:
    """Runs only one of the two. Both give a value, or both a tuple of the same kind, with the types of `if_so`'s."""
    with _inner_scope():
        given = if_so()
        results = [tensor(one) for one in _as_tuple(given)]
        then_branch = _body([], results)
    dtypes = [one.dtype for one in results]
    with _inner_scope():
        else_branch = _body([], [tensor(*pair) for pair in zip(_as_tuple(if_not()), dtypes, strict=True)])
    return _like(
        given, operator_with_outputs("If", [condition], dtypes, then_branch=then_branch, else_branch=else_branch)
    )


def loop(times: Tensor, body: Callable[[Tensor], _Result]) -> _Result:
    """The stacked results of `body` for each index below `times`, which must be 1 or more."""
    with _inner_scope():
        index, goes_on = Tensor(np.int64), Tensor(bool)
        given = body(index)
        results = [tensor(one) for one in _as_tuple(given)]
        graph = _body([index, goes_on], [goes_on, *results])
    return _like(given, operator_with_outputs("Loop", [times, True], [one.dtype for one in results], body=graph))


def folded(times: Tensor, step: Callable[..., Sequence[Tensor]], start: Sequence[Tensor]) -> list[Tensor]:
    """What `step` makes of `start` in the end. It gets each index below `times`, and what it last gave."""
    with _inner_scope():
        index, goes_on, state = Tensor(np.int64), Tensor(bool), [Tensor(one.dtype) for one in start]
        graph = _body([index, goes_on, *state], [goes_on, *step(index, *state)])
    return operator_with_outputs("Loop", [times, True, *start], [one.dtype for one in start], body=graph)


def until_stable(start: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
    """Repeats `step` until it changes nothing."""
    with _inner_scope():
        inputs = [Tensor(np.int64), Tensor(bool), Tensor(start.dtype)]
        after = step(inputs[-1])
        graph = _body(inputs, [~after.equals(inputs[-1]).all(), after])
    return operator("Loop", None, True, start, dtype=start.dtype, body=graph)


def inlined(model: onnx.ModelProto, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Another model's outputs by name. It takes those of `inputs` that it names."""
    scope = _SCOPE.get()
    prefix = f"m{next(scope.numbers)}/"
    graph = compose.add_prefix_graph(model.graph, prefix)
    for one in graph.input:
        scope.nodes.append(helper.make_node("Identity", [inputs[one.name.removeprefix(prefix)].name], [one.name]))
    scope.nodes += graph.node
    scope.stored += graph.initializer
    return {
        one.name.removeprefix(prefix): Tensor(helper.tensor_dtype_to_np_dtype(one.type.tensor_type.elem_type), one.name)
        for one in graph.output
    }


def traced(
    function: Callable[[dict[str, Tensor]], Mapping[str, Value]], inputs: Signature, outputs: Signature
) -> onnx.ModelProto:
    """The checked model of a function from named tensors to named tensors."""
    with _entered(_Scope()) as scope:
        results = function({name: Tensor(dtype, name) for name, (dtype, _) in inputs.items()})
        for name, (dtype, _) in outputs.items():
            scope.nodes.append(helper.make_node("Identity", [tensor(results[name], dtype).name], [name]))
    declared = [
        [helper.make_tensor_value_info(name, _onnx_type(dtype), shape) for name, (dtype, shape) in signature.items()]
        for signature in (inputs, outputs)
    ]
    return standard_model(_graph(scope, declared[0], declared[1]), "bt-edge firmware")


@contextmanager
def _entered(scope: _Scope) -> Iterator[_Scope]:
    token = _SCOPE.set(scope)
    try:
        yield scope
    finally:
        _SCOPE.reset(token)


def _inner_scope() -> Any:
    return _entered(_Scope(_SCOPE.get().numbers))


def _body(inputs: Sequence[Tensor], results: Sequence[Tensor]) -> onnx.GraphProto:
    """A loop's first two inputs are scalars. No other shape is declared."""
    scope, outputs = _SCOPE.get(), [Tensor(one.dtype) for one in results]
    for result, output in zip(results, outputs, strict=True):  # a body must make each thing that it gives
        scope.nodes.append(helper.make_node("Identity", [result.name], [output.name]))
    declared = [
        helper.make_tensor_value_info(one.name, _onnx_type(one.dtype), [] if place < min(2, len(inputs)) else None)
        for place, one in enumerate((*inputs, *outputs))
    ]
    return _graph(scope, declared[: len(inputs)], declared[len(inputs) :])


def _graph(scope: _Scope, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.GraphProto:
    """Without what no output depends on, which onnxruntime would run, or warn of."""
    needed, nodes = {one.name for one in outputs}, []
    for node in reversed(scope.nodes):
        if needed.intersection(node.output):
            needed.update(_names_read(node))
            node.name = node.name or node.output[0]  # older onnxruntime needs names to tell what it fuses apart
            nodes.append(node)
    return helper.make_graph(nodes[::-1], "body", inputs, outputs, [one for one in scope.stored if one.name in needed])


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)


def _as_tuple(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else (given,)


def _like(given: _Result, values: list[Tensor]) -> _Result:
    return cast(_Result, getattr(given, "_make", tuple)(values) if isinstance(given, tuple) else values[0])


def _onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
