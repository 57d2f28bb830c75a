"""What a student learns from a teacher: its answers, its features and, for the mask kind, its maps."""

import torch
from torch import Tensor
from torch.nn import functional

from bt_export.errors import RunError
from bt_export.networks.base import Lesions, Net, Outputs
from bt_export.training.run import Data, Plan, Run

_SOFTENING = 2.0
_CELL_WEIGHT = 2.0
_MAP_WEIGHT, _OUTLINE_WEIGHT, _CORE_WEIGHT = 5.0, 2.0, 0.5
_SCAN_WEIGHT = 0.3  # of the brain score and the sequence
_BLENDED_SHARE = 0.25  # of a batch


def load_teacher(plan: Plan, data: Data) -> Net | None:
    """The finished network that the plan names, if it suits this student."""
    if plan.teacher is None:
        return None
    other = Run.open(plan.teacher)
    if _shared_settings(plan) != _shared_settings(other.plan):
        raise RunError("a teacher needs its student's data, split, seed, network.size and network.width")
    if {plan.recipe.network.kind, other.plan.recipe.network.kind} not in ({"mask"}, {"lesion"}):
        raise RunError("a teacher and its student both need network.kind = 'mask', or both 'lesion'")
    return other.trained_network(data).requires_grad_(False)


def _shared_settings(plan: Plan) -> tuple[object, ...]:
    """On any other split, the teacher would have seen the student's validation slices."""
    split = plan.data, plan.split, plan.held_out, plan.validation_fold, plan.validation_sites, plan.seed
    return *split, plan.recipe.network.size, plan.recipe.network.width


def take_last_layers(student: Net, teacher: Net) -> None:
    """The student learns the teacher's features, so the layers that don't touch the backbone fit them already."""
    state = {name: v for name, v in teacher.state_dict().items() if not name.startswith(("trunk.", "detail."))}
    student.load_state_dict(state, strict=False)


def with_blends(images: Tensor) -> Tensor:
    """The images, and then blends of some pairs. On those the teacher can't just repeat a label that it has learnt."""
    count = round(_BLENDED_SHARE * len(images))
    images, weights = images.float(), torch.rand(count, 1, 1, device=images.device)
    return torch.cat([images, torch.lerp(images[:count], images[count : 2 * count], weights)])


def imitation_loss(student: Net, outputs: Outputs, teacher: Net, taught: Outputs) -> Tensor:
    """One value an image."""
    ours, theirs = outputs.lesions, taught.lesions
    assert ours and theirs
    answers = _softened_divergence(student.logits(outputs), teacher.logits(taught))
    loss = answers / 2 + _CELL_WEIGHT * _cell_loss(ours, theirs)
    if ours.core_logits is None or ours.sequence_logits is None:
        return loss
    assert theirs.core_logits is not None and theirs.sequence_logits is not None
    maps = _map_loss(ours.map_logits, theirs.map_logits)
    cores = _map_loss(ours.core_logits, theirs.core_logits)
    sequences = _softened_divergence(ours.sequence_logits, theirs.sequence_logits)
    brain = _softened_entropy(ours.brain_logit, theirs.brain_logit)
    return loss + maps + _CORE_WEIGHT * cores + _SCAN_WEIGHT * (sequences + brain)


def divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    """Of each row's softmax from the wanted one."""
    return functional.kl_div(logits.log_softmax(1), wanted.log_softmax(1), reduction="none", log_target=True).sum(1)


def _softened_divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    return divergence(logits / _SOFTENING, wanted / _SOFTENING) * _SOFTENING**2


def _softened_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    softened = (wanted / _SOFTENING).sigmoid()
    return functional.binary_cross_entropy_with_logits(logits / _SOFTENING, softened, reduction="none") * _SOFTENING**2


def _map_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    """The second term is one less Dice, so a small lesion counts as much as a large one."""
    ours, theirs = logits.sigmoid(), wanted.sigmoid()
    outline = (ours - theirs).square().sum((1, 2)) / (1 + (ours.square() + theirs.square()).sum((1, 2)))
    return _MAP_WEIGHT * _softened_entropy(logits, wanted).mean((1, 2)) + _OUTLINE_WEIGHT * outline


def _cell_loss(outputs: Lesions, taught: Lesions) -> Tensor:
    """Match the teacher's features: half the weight is spread evenly, and half lies where its map points."""
    attention = taught.map_logits.flatten(1).softmax(1).view_as(taught.map_logits)
    stride = attention.shape[1] // taught.cells.shape[2]
    weights = functional.avg_pool2d(attention, stride, divisor_override=1) + stride**2 / attention[0].numel()
    error = (outputs.cells - taught.cells).square().mean(1) / taught.cells.square().mean()
    return (error * weights).sum((1, 2)) / 2
