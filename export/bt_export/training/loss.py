"""What the network is taught: the class, where the lesion is and isn't, the sequence, and whether it sees a brain."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bt_export.networks.base import Lesions, Net
from bt_export.networks.mask import evidence_of
from bt_export.training.batches import UNKNOWN, Batch

_EXCLUDED = -1e4
_MAP_WEIGHT = 0.5
_BRAIN_WEIGHT = 0.5
_CELL_WEIGHT = 2.0
_SOFTENING = 2.0
_SEQUENCE_WEIGHT = 0.3
_CELLS_WEIGHT, _DICE_WEIGHT, _OUTSIDE_WEIGHT = 10.0, 2.0, 0.4
_CLEAR_CELLS = 2  # this far from the marks, there is no lesion
_SWELLING_CELLS = 2
_CORE_WEIGHT = 0.5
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
    outputs = network(batch.images)
    with torch.no_grad():
        taught = teacher(batch.images) if teacher else None
    with torch.autocast(batch.images.device.type, enabled=False):
        logits = functional.linear(outputs.features, *network.linear_head())
        loss = label_loss(logits, batch.allowed)

        # Smooth among the kinds of lesion only: doubt about the kind must not become doubt about the lesion.
        kinds = [index for index in range(logits.shape[1]) if index != network.background]
        typed = (batch.allowed.sum(1) == 1) & batch.allowed[:, kinds].any(1)
        loss = loss - smoothing * typed * logits[:, kinds].log_softmax(1).mean(1)

        found = torch.zeros_like(loss)
        if network.background is not None:
            found = 1 - logits.detach().softmax(1)[:, network.background]
        if outputs.lesions is None:
            return Loss(loss.mean(), found)
        if teacher and taught and taught.lesions:
            wanted = functional.linear(taught.features, *teacher.linear_head()).detach()
            loss = (loss + _divergence(logits / _SOFTENING, wanted / _SOFTENING) * _SOFTENING**2) / 2
            loss = loss + _CELL_WEIGHT * _cell_loss(outputs.lesions, taught.lesions)

        total = (loss + _BRAIN_WEIGHT * _brain_loss(outputs.lesions.brain_logit, batch)).sum()
        if outputs.lesions.sequence_logits is None or outputs.lesions.core_logits is None:
            boxed = ~batch.boxes[:, 0].isnan()
            total = total + _MAP_WEIGHT * _map_loss(outputs.lesions.map_logits[boxed], batch.boxes[boxed]).sum()
        else:
            sequences = functional.cross_entropy(
                outputs.lesions.sequence_logits, batch.sequences, ignore_index=UNKNOWN, reduction="sum"
            )
            masks = masks_loss(outputs.lesions.map_logits, outputs.lesions.core_logits, batch).sum()
            total = total + _SEQUENCE_WEIGHT * sequences + masks
        return Loss(total / len(loss), found)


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


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    return functional.kl_div(logits.log_softmax(1), wanted.log_softmax(1), reduction="none", log_target=True).sum(1)


def _cell_loss(outputs: Lesions, taught: Lesions) -> Tensor:
    """Match the teacher's features: half the weight is spread evenly, and half lies where its map points."""
    attention = taught.map_logits.flatten(1).softmax(1).view_as(taught.map_logits)
    stride = attention.shape[1] // taught.cells.shape[2]
    weights = functional.avg_pool2d(attention, stride, divisor_override=1) + stride**2 / attention[0].numel()
    error = (outputs.cells - taught.cells).square().mean(1) / taught.cells.square().mean()
    return (error * weights).sum((1, 2)) / 2


def _map_loss(logits: Tensor, boxes: Tensor) -> Tensor:
    """The map should take the lesion's shape, and what lies well outside the box should look healthy by itself."""
    side = logits.shape[1]
    cells = (torch.arange(side, device=logits.device) + 0.5) / side
    centre, half = (boxes[:, :2] + boxes[:, 2:]) / 2, ((boxes[:, 2:] - boxes[:, :2]) / 2).clamp(min=0.5 / side)
    x, y = ((cells - centre[..., None]).abs()).unbind(1)
    radius_squared = (x / half[:, :1])[:, None, :] ** 2 + (y / half[:, 1:])[:, :, None] ** 2
    shape = _divergence(logits.flatten(1), -2 * radius_squared.flatten(1))
    reach = 1.3 * half + 1.5 / side
    near = (x < reach[:, :1])[:, None, :] & (y < reach[:, 1:])[:, :, None]
    return shape + functional.softplus(logits.masked_fill(near, _EXCLUDED).flatten(1).logsumexp(1))
