"""What the network is taught: the class, where the lesion is and isn't, the sequence, and whether it sees a brain."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bt_export.networks.base import Lesions, Net, Outputs
from bt_export.networks.mask import evidence_of
from bt_export.training.batches import UNKNOWN, Batch
from bt_export.training.distillation import divergence, imitation_loss, with_blends

_EXCLUDED = -1e4
_MAP_WEIGHT = 0.5
_BRAIN_WEIGHT = 0.5
_SEQUENCE_WEIGHT = 0.3
_CELLS_WEIGHT, _DICE_WEIGHT, _OUTSIDE_WEIGHT = 10.0, 2.0, 0.4
_CLEAR_CELLS = 2  # this far from the marks, there is no lesion
_SWELLING_CELLS = 2
_CORE_WEIGHT = 0.5
_TAUGHT_LABEL_WEIGHT = 0.5  # of the class, where a teacher gives its answer too
_TRUST = 1.5  # a picture counts fully down to a brain score of one over this


def label_loss(logits: Tensor, allowed: Tensor) -> Tensor:
    """Cross-entropy, where a label may allow several classes. One value a slice."""
    return -logits.log_softmax(1).masked_fill(~allowed, _EXCLUDED).logsumexp(1)


class Loss(NamedTuple):
    """Of one batch."""

    total: Tensor
    lesion_probabilities: Tensor  # for each example; all 0 without a background class


def training_loss(network: Net, batch: Batch, smoothing: float, teacher: Net | None) -> Loss:
    """All that the network's kind can learn from the batch."""
    images = with_blends(batch.images) if teacher and network.settings.kind == "mask" else batch.images
    with torch.no_grad():
        taught = teacher(images) if teacher else None
    outputs = network(images)
    with torch.autocast(images.device.type, enabled=False):
        labelled = _first(outputs, len(batch.images))
        logits = network.logits(labelled)
        total = _class_loss(logits, batch.allowed, network.background, smoothing).mean()
        if teacher and taught:
            total = _TAUGHT_LABEL_WEIGHT * total + imitation_loss(network, outputs, teacher, taught).mean()
        if labelled.lesions:
            total = total + _lesions_loss(labelled.lesions, batch) / len(logits)
        if network.background is None:
            return Loss(total, logits.new_zeros(len(logits)))
        return Loss(total, 1 - logits.detach().softmax(1)[:, network.background])


def _first(outputs: Outputs, count: int) -> Outputs:
    if len(outputs.features) == count or outputs.lesions is None:
        return outputs
    return Outputs(outputs.features[:count], Lesions._make(v if v is None else v[:count] for v in outputs.lesions))


def _class_loss(logits: Tensor, allowed: Tensor, background: int | None, smoothing: float) -> Tensor:
    """Smoothed among the kinds of lesion only: doubt about the kind must not become doubt about the lesion."""
    kinds = [index for index in range(logits.shape[1]) if index != background]
    typed = (allowed.sum(1) == 1) & allowed[:, kinds].any(1)
    return label_loss(logits, allowed) - smoothing * typed * logits[:, kinds].log_softmax(1).mean(1)


def _lesions_loss(lesions: Lesions, batch: Batch) -> Tensor:
    """Summed over the batch."""
    brain = _BRAIN_WEIGHT * _brain_loss(lesions.brain_logit, batch).sum()
    if lesions.sequence_logits is None or lesions.core_logits is None:
        boxed = ~batch.boxes[:, 0].isnan()
        return brain + _MAP_WEIGHT * _map_loss(lesions.map_logits[boxed], batch.boxes[boxed]).sum()
    sequences = functional.cross_entropy(
        lesions.sequence_logits, batch.sequences, ignore_index=UNKNOWN, reduction="sum"
    )
    return brain + _SEQUENCE_WEIGHT * sequences + masks_loss(lesions.map_logits, lesions.core_logits, batch).sum()


def _brain_loss(logits: Tensor, batch: Batch) -> Tensor:
    """A picture that nobody vouches for stops counting once it plainly looks like no brain MR: it may be a CT."""
    loss = functional.binary_cross_entropy_with_logits(logits, batch.holds_brain.nan_to_num(), reduction="none")
    trust = torch.where(batch.is_vouched, 1, (_TRUST * logits.detach().sigmoid()).clamp(max=1))
    return ~batch.holds_brain.isnan() * trust * loss


def masks_loss(map_logits: Tensor, core_logits: Tensor, batch: Batch) -> Tensor:
    """The mask shows a lesion with its swelling, whose reach is unknown where only the core is marked."""
    surely, possibly = batch.marks.unbind(-1)
    is_core, is_unclear = (flags[:, None, None] for flags in (batch.cores == 1, batch.cores.isnan()))
    swelling = _widened(possibly, _SWELLING_CELLS) * is_core
    whole = mask_loss(map_logits, surely, torch.maximum(possibly, swelling))
    core = mask_loss(core_logits, surely * is_core, possibly * (is_core | is_unclear))
    return whole + _CORE_WEIGHT * core


def _widened(marks: Tensor, cells: int) -> Tensor:
    return functional.max_pool2d(
        functional.max_pool2d(marks, (2 * cells + 1, 1), 1, (cells, 0)), (1, 2 * cells + 1), 1, (0, cells)
    )


def mask_loss(logits: Tensor, surely: Tensor, possibly: Tensor) -> Tensor:
    """Cross-entropy and Dice where the marks are sure, and what lies well outside them should look healthy."""
    known = 1 - (possibly - surely).clamp(0, 1)
    cells = (known * functional.binary_cross_entropy_with_logits(logits, surely, reduction="none")).mean((1, 2))

    found, area = known * logits.sigmoid(), surely.sum((1, 2))
    dice = 2 * (found * surely).sum((1, 2)) / (found.square() + surely.square()).sum((1, 2)).clamp(min=1e-3)
    is_marked = area > 0.5

    near = _widened(possibly, _CLEAR_CELLS) > 0
    outside = functional.softplus(evidence_of(logits.masked_fill(near, _EXCLUDED).flatten(1)))[:, 0]
    is_partly_clear = near.flatten(1).any(1) & (possibly.mean((1, 2)) < 0.5)
    return _CELLS_WEIGHT * cells + _DICE_WEIGHT * is_marked * (1 - dice) + _OUTSIDE_WEIGHT * is_partly_clear * outside


def _map_loss(logits: Tensor, boxes: Tensor) -> Tensor:
    """The map should take the lesion's shape, and what lies well outside the box should look healthy by itself."""
    side = logits.shape[1]
    cells = (torch.arange(side, device=logits.device) + 0.5) / side
    centre, half = (boxes[:, :2] + boxes[:, 2:]) / 2, ((boxes[:, 2:] - boxes[:, :2]) / 2).clamp(min=0.5 / side)
    x, y = ((cells - centre[..., None]).abs()).unbind(1)
    radius_squared = (x / half[:, :1])[:, None, :] ** 2 + (y / half[:, 1:])[:, :, None] ** 2
    shape = divergence(logits.flatten(1), -2 * radius_squared.flatten(1))
    reach = 1.3 * half + 1.5 / side
    near = (x < reach[:, :1])[:, None, :] & (y < reach[:, 1:])[:, :, None]
    return shape + functional.softplus(logits.masked_fill(near, _EXCLUDED).flatten(1).logsumexp(1))
