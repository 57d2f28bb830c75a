"""Fine-tune a model's mask. A small branch learns to correct it from the network's own layers, which stay as they are.

So nothing else that the network answers can be forgotten, and a file of any precision can be tuned without its run.
"""

import copy
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from bt_export.adapt.graphs import MAPS, Extension
from bt_export.data.dataset import Slices
from bt_export.data.masks import WITH_CONTRAST
from bt_export.data.series import LabelledSeries
from bt_export.graph.compose import STEP, traced
from bt_export.graph.verify import run_exactly, session_for
from bt_export.recipes.tables import Augmentation, Network, Recipe, Schedule
from bt_export.training.batches import Batches
from bt_export.training.loss import mask_loss
from bt_export.training.memory import kept_memory
from bt_export.training.schedule import learning_rate, new_optimiser
from bt_runtime.model import INPUT, SEQUENCE_PROBABILITIES, TUMOUR_MAP, ModelInfo

LEAST_MASKED_PATIENTS = 5  # in a sequence
_SLABS_A_STEP = 40
_LEARNING_RATE = 1e-2
_COARSE_WIDTH, _FINE_WIDTH = 24, 8
_TAPS = 3
_SEEN_CORE, _DRIFT_WEIGHT = 0.5, 30.0
_TINY = 1e-6
_LOGIT_UNIT = 5.0  # a mask's logits are this much larger than what the branch's layers hold


class Correction(nn.Module):
    """From the old maps, the sequence and some layers (the finest first) to the new maps' logits."""

    is_taught: Tensor  # for each sequence and map

    def __init__(self, layers: Sequence[Tensor], is_taught: Tensor) -> None:
        super().__init__()
        sequences, maps = is_taught.shape
        self.register_buffer("is_taught", is_taught)
        self.inlets = nn.ModuleList(_Inlet(one, _COARSE_WIDTH if n else _FINE_WIDTH) for n, one in enumerate(layers))
        self.sequence = nn.Linear(sequences, _COARSE_WIDTH)
        self.mix = nn.Conv2d(_COARSE_WIDTH, _COARSE_WIDTH, 3, padding=1)
        self.narrow = nn.Conv2d(_COARSE_WIDTH, _FINE_WIDTH, 1)
        self.old = nn.Conv2d(maps, _FINE_WIDTH, 3, padding=1)
        self.last = nn.Conv2d(_FINE_WIDTH, 2 * maps, 3, padding=1)  # a shift and a scale for each cell
        for values in self.last.parameters():  # it starts as the old maps
            nn.init.zeros_(values)

    def forward(self, maps: Tensor, sequences: Tensor, *layers: Tensor) -> Tensor:
        """A sequence that was not taught keeps its old maps."""
        old = (maps + _TINY).log() - (1 - maps + _TINY).log()
        fine, coarse, *coarser = (inlet(one) for inlet, one in zip(self.inlets, layers, strict=True))
        for one in coarser:
            coarse = coarse + _resized(one, coarse)
        coarse = self.mix((coarse + self.sequence(sequences)[..., None, None]).relu()).relu()
        mixed = _resized(fine, old) + _resized(self.narrow(coarse), old) + self.old(old / _LOGIT_UNIT)
        found: Tensor = self.last(mixed.relu())
        count = maps.shape[1]
        change = _LOGIT_UNIT * found[:, :count] + old * found[:, count:]
        return old + (sequences @ self.is_taught)[..., None, None] * change


class _Inlet(nn.Conv2d):
    """Takes a layer's channels as if they were of one size, which quantising and folded norms leave far from true."""

    unit: Tensor | None

    def __init__(self, example: Tensor, width: int) -> None:
        super().__init__(example.shape[1], width, 1)
        sizes = example.square().mean((0, 2, 3), keepdim=True).sqrt()
        self.register_buffer("unit", sizes + 0.1 * sizes.mean() + _TINY)

    def forward(self, input: Tensor) -> Tensor:
        return functional.conv2d(input, self.weight if self.unit is None else self.weight / self.unit, self.bias)

    def fold(self) -> None:
        """Leave plain weights, which every engine takes."""
        assert self.unit is not None
        self.weight, self.unit = nn.Parameter(self.weight / self.unit), None


def _resized(values: Tensor, like: Tensor) -> Tensor:
    return values if values.shape[-2:] == like.shape[-2:] else functional.interpolate(values, like.shape[-2:])


class Tuned(NamedTuple):
    """A branch without each fold, and last one that learnt from all."""

    branches: list[Correction]
    taps: Sequence[str]
    traced: onnx.ModelProto  # takes a branch's weights, and then its inputs

    def graphs(self, graph: onnx.ModelProto, info: ModelInfo, sequences: Collection[str]) -> list[onnx.ModelProto]:
        """The slice graph with each branch, which corrects only these sequences."""
        is_taught = _is_taught(graph, info, sequences)
        return [self._attached(graph, info, one.state_dict() | {"is_taught": is_taught}) for one in self.branches]

    def _attached(self, graph: onnx.ModelProto, info: ModelInfo, weights: Mapping[str, Tensor]) -> onnx.ModelProto:
        extension = Extension(graph.graph, info, "mask")
        given = [extension.constant(values.contiguous().numpy()) for values in weights.values()]
        maps = _maps_of(graph)
        old = [extension.add("Unsqueeze", extension.supersede(name), [1]) for name in maps]
        given += [extension.add("Concat", *old, axis=1), SEQUENCE_PROBABILITIES]
        given += [extension.add("Cast", tap, to=onnx.TensorProto.FLOAT) for tap in self.taps]
        inputs = {f"input{number}": name for number, name in enumerate(given)}
        new = extension.inline(self.traced, inputs)
        for index, name in enumerate(maps):
            extension.add("Gather", new, np.int64(index), output=name, axis=1)
        return extension.finished()


def taps_of(graph: onnx.ModelProto, info: ModelInfo) -> list[str]:
    """What the network's last convolution at each scale takes, from the mask's scale down. Empty if too few."""
    convolutions = [node for node in graph.graph.node if node.op_type == "Conv" and not node.name.startswith(STEP)]
    names = list(dict.fromkeys(node.input[0] for node in convolutions))
    found = run_exactly(_exposing(graph, names), np.zeros((1, *info.input_shape), np.uint8))
    by_side = {found[name].shape[-1]: name for name in names if len(found[name]) == 1}  # several, with test-time views
    sides = sorted((side for side in by_side if 1 < side <= found[TUMOUR_MAP].shape[-1]), reverse=True)
    return [by_side[side] for side in sides[:_TAPS]] if len(sides) > 1 else []


def taught_sequences(masked: Collection[tuple[str, str | None]]) -> list[str]:
    """Those with enough among these pairs of a patient with a mask and a sequence."""
    counts = Counter(sequence for _, sequence in set(masked) if sequence)
    return sorted(sequence for sequence, count in counts.items() if count >= LEAST_MASKED_PATIENTS)


@kept_memory()
def tune(
    graph: onnx.ModelProto,
    info: ModelInfo,
    taps: Sequence[str],
    series: Sequence[LabelledSeries],
    folds: Mapping[str, int],
    steps: int,
) -> Tuned:
    """`folds` has each patient's. All the branches learn at once, so that the network sees each slab only once."""
    count = max(folds.values()) + 1
    recipe = _recipe(info, steps, count)
    streams = {
        fold: _batches(members, recipe, info, fold)
        for fold in range(count)
        if (members := [one for one in series if folds[one.group] == fold])
    }
    session, maps = session_for(_exposing(graph, taps), fused=True), _maps_of(graph)

    def examples(step: int) -> tuple[list[Tensor], Tensor, Tensor]:
        """The branch's inputs, the marks, and each slab's fold."""
        batches = {fold: stream[step] for fold, stream in streams.items()}
        images = torch.cat([batch.images for batch in batches.values()]).numpy()
        outputs = session.run([*maps, SEQUENCE_PROBABILITIES, *taps], {INPUT: images})
        inputs = [torch.from_numpy(one).float() for one in (np.stack(outputs[: len(maps)], 1), *outputs[len(maps) :])]
        marks = torch.cat([batch.marks for batch in batches.values()]).movedim(-1, 1)
        marks = functional.adaptive_avg_pool2d(marks, inputs[0].shape[-1]).movedim(1, -1)
        return inputs, marks, torch.tensor([fold for fold, batch in batches.items() for _ in batch.images])

    first, taught = examples(0)[0], {str(one.entry.sequence) for one in series}
    torch.manual_seed(0)
    start = Correction(first[2:], _is_taught(graph, info, taught))
    start.to(memory_format=torch.channels_last)
    branches = [copy.deepcopy(start) for _ in range(count + 1)]  # the last one leaves out no fold
    optimisers = [new_optimiser(branch, recipe.schedule) for branch in branches]
    for step in trange(steps, desc="tuning the mask", disable=None, leave=False):
        inputs, marks, of_fold = examples(step)
        inputs[2:] = [layer.contiguous(memory_format=torch.channels_last) for layer in inputs[2:]]
        for left_out, (branch, optimiser) in enumerate(zip(branches, optimisers, strict=True)):
            for group in optimiser.param_groups:
                group["lr"] = learning_rate(recipe.schedule, (step + 0.5) / steps, ())
            optimiser.zero_grad()
            maps_loss(branch(*inputs), inputs[0], marks)[of_fold != left_out].mean().backward()
            nn.utils.clip_grad_norm_(branch.parameters(), 1.0, foreach=True)
            optimiser.step()
    for layer in nn.ModuleList(branches).modules():
        if isinstance(layer, _Inlet):
            layer.fold()
    return Tuned(branches, taps, _traced(branches[-1], first))


def maps_loss(logits: Tensor, old: Tensor, marks: Tensor) -> Tensor:
    """One value a slab. Of two maps, the one that the runtime would outline learns the marks, and the other stays.

    So masks of enhancing cores don't wear away the outline of a tumour that has none, nor the other way round.
    """
    taught = torch.stack([mask_loss(one, *marks.unbind(-1)) for one in logits.unbind(1)], 1)
    if old.shape[1] == 1:
        return taught[:, 0]
    has_core, is_marked = old[:, 1].amax((1, 2)) >= _SEEN_CORE, marks.amax((1, 2, 3)) > 0
    stays = torch.stack([has_core, ~has_core], 1) & is_marked[:, None]
    drift = functional.binary_cross_entropy_with_logits(logits, old, reduction="none").mean((2, 3))
    return torch.where(stays, _DRIFT_WEIGHT * drift, taught).sum(1)


def _maps_of(graph: onnx.ModelProto) -> list[str]:
    return [name for name in MAPS if any(value.name == name for value in graph.graph.output)]


def _is_taught(graph: onnx.ModelProto, info: ModelInfo, sequences: Collection[str]) -> Tensor:
    """For each sequence and map. The core's map is only ever outlined on contrast T1."""
    return torch.tensor(
        [
            [float(name in sequences and (one == TUMOUR_MAP or name == WITH_CONTRAST)) for one in _maps_of(graph)]
            for name in info.sequences
        ]
    )


def _recipe(info: ModelInfo, steps: int, folds: int) -> Recipe:
    """The slabs are only moved: the branch is to learn this site's look, where the network had to learn every look."""
    schedule = Schedule(
        epochs=steps,  # an epoch has at least one batch
        batch_size=max(2, _SLABS_A_STEP // folds),
        learning_rate=_LEARNING_RATE,
        slabs_per_series=_SLABS_A_STEP,
        outliers=0,
    )
    network = Network(kind="mask", backbone="", size=info.input_size)
    moves = Augmentation(rotation_degrees=20, zoom=0.2, mirror=True)
    return Recipe(name="adapt", network=network, augmentation=moves, schedule=schedule)


def _batches(series: Sequence[LabelledSeries], recipe: Recipe, info: ModelInfo, seed: int) -> Batches:
    assert info.background
    return Batches(Slices.empty(len(info.classes)), series, recipe, info.classes.index(info.background), seed)


def _exposing(graph: onnx.ModelProto, tensors: Sequence[str]) -> onnx.ModelProto:
    probe = copy.deepcopy(graph)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors)
    return probe


class _WithAnyWeights(nn.Module):
    """Takes a branch's weights before its inputs. Tracing takes seconds, and so one graph serves every fold."""

    def __init__(self, branch: Correction) -> None:
        super().__init__()
        self.branch, self._names = branch, list(branch.state_dict())

    def forward(self, *given: Tensor) -> Tensor:
        weights = dict(zip(self._names, given, strict=False))
        logits: Tensor = torch.func.functional_call(self.branch, weights, given[len(weights) :])
        return logits.sigmoid()


def _traced(branch: Correction, inputs: Sequence[Tensor]) -> onnx.ModelProto:
    weights = [values.clone(memory_format=torch.contiguous_format) for values in branch.state_dict().values()]
    named = {f"input{number}": values for number, values in enumerate((*weights, *inputs))}
    dynamic_axes = (None,) * len(weights) + ({0: torch.export.Dim("batch")},) * len(inputs)
    return traced(_WithAnyWeights(branch), named, ["corrected"], (dynamic_axes,))
