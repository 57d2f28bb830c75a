"""Add to a finished ONNX graph, and keep what it answered before."""

import base64
import copy
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import compose, helper, numpy_helper

from bt_export.graph.compose import STEP, standard_model
from bt_runtime.model import CORE_MAP, EARLIER, SERIES_PROBABILITIES, SPACING, TUMOUR_MAP, ModelInfo

ADAPTED = "adapted"  # the key of the provenance
MAPS = (TUMOUR_MAP, CORE_MAP)


def generation(info: ModelInfo) -> int:
    """How often the model has been adapted."""
    return int(info.provenance.get(ADAPTED, {}).get("times", 0))


class Extension:
    """A graph that is being added to. Tensors are their names."""

    def __init__(self, graph: onnx.GraphProto, info: ModelInfo, part: str) -> None:
        self.graph = copy.deepcopy(graph)
        self._prefix = f"{STEP}{part}{generation(info) + 1}/"  # as a step, it stays in FP32 in any precision

    def add(self, operator: str, *inputs: str | ArrayLike, output: str = "", **attributes: int) -> str:
        """One node. An input that is no name becomes a constant."""
        name, names = self._new_name(), [one if isinstance(one, str) else self.constant(one) for one in inputs]
        node = helper.make_node(operator, names, [output or name], name)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self.graph.node.append(node)
        return output or name

    def constant(self, values: ArrayLike) -> str:
        """A stored tensor."""
        name = f"{self._prefix}constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def inline(self, inner: onnx.ModelProto, inputs: Mapping[str, str]) -> str:
        """A copy of a graph with one output. Its inputs are the tensors of the same names, unless `inputs` says."""
        prefix, graph = f"{self._new_name()}/", copy.deepcopy(inner.graph)
        for number, node in enumerate(graph.node):
            node.name = f"node{number}"
        graph = compose.add_prefix_graph(graph, prefix)
        rename(graph, {prefix + value.name: inputs.get(value.name, value.name) for value in inner.graph.input})
        self.graph.node.extend(graph.node)
        self.graph.initializer.extend(graph.initializer)
        return str(graph.output[0].name)

    def supersede(self, name: str) -> str:
        """Free an output's name for a new tensor, and return that of the old one, which joins the earlier ones."""
        old = self._renamed(name)
        stacked = self.add("Unsqueeze", old, [1])
        outputs = {value.name: value for value in self.graph.output}
        if EARLIER[name] in outputs:
            self.add("Concat", self._renamed(EARLIER[name]), stacked, output=EARLIER[name], axis=1)
            outputs[EARLIER[name]].type.tensor_type.shape.dim[1].dim_value += 1
        else:
            self.add("Identity", stacked, output=EARLIER[name])
            shape = ["batch", 1, *_sides(outputs[name])]
            self.graph.output.append(helper.make_tensor_value_info(EARLIER[name], onnx.TensorProto.FLOAT, shape))
        return old

    def finished(self) -> onnx.ModelProto:
        """The checked model."""
        return standard_model(self.graph, self.graph.name)

    def _new_name(self) -> str:
        return f"{self._prefix}{len(self.graph.node)}"

    def _renamed(self, name: str) -> str:
        rename(self.graph, {name: self._prefix + name})
        return self._prefix + name


class SeriesExtension(Extension):
    """A new series graph, over the outputs of the slice graph `after`, which was made from `before`."""

    def __init__(self, before: onnx.ModelProto, after: onnx.ModelProto, info: ModelInfo) -> None:
        assert info.series_part
        self._old = onnx.load_from_string(base64.b64decode(info.series_part.graph_base64))
        self._outputs = {value.name: value for value in after.graph.output}
        self._kept = {name: (_depth(before, name), _depth(after, name)) for name in EARLIER}
        super().__init__(helper.make_graph([], self._old.graph.name, [], self._old.graph.output), info, "series")

    def old_answer(self, but_with_new: Collection[str] = ()) -> str:
        """The series probabilities as they were before, or as they are with the new values of these outputs."""
        inputs = {
            name: self.add("Gather", EARLIER[name], np.int64(before), axis=1)
            for name, (before, after) in self._kept.items()
            if after > before and name not in but_with_new
        }
        return self.inline(self._old, inputs)

    def packed(self, answer: str) -> str:
        """The graph that gives this tensor, in base64."""
        self.add("Identity", answer, output=SERIES_PROBABILITIES)
        used = {name for node in self.graph.node for name in node.input}
        shapes: dict[str, list[int | str]] = {SPACING: [2]}
        shapes |= {name: ["slabs", *_sides(value)] for name, value in self._outputs.items()}
        for name in shapes.keys() & EARLIER.values():
            shapes[name][1] = f"{name}_count"  # the next adaptation adds one
        for name, shape in shapes.items():
            if name in used:
                self.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return base64.b64encode(self.finished().SerializeToString()).decode()


def rename(graph: onnx.GraphProto, new_names: Mapping[str, str]) -> None:
    """Tensors, wherever a node takes or gives them."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]


def _sides(value: onnx.ValueInfoProto) -> list[int | str]:
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]]


def _depth(model: onnx.ModelProto, name: str) -> int:
    """How many earlier values of this output it gives."""
    return next((int(_sides(value)[0]) for value in model.graph.output if value.name == EARLIER[name]), 0)
