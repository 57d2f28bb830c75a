"""What the network is taught: the class, where the lesion is and isn't, and whether it sees a brain."""

import torch
from torch import Tensor
from torch.nn import functional

from bt_export.networks.base import Lesions, Net
from bt_export.training.batches import Batch

_EXCLUDED = -1e4
_MAP_WEIGHT = 0.5
_BRAIN_WEIGHT = 0.5
_CELL_WEIGHT = 2.0
_SOFTENING = 2.0


def label_loss(logits: Tensor, allowed: Tensor) -> Tensor:
    """Cross-entropy, where a label may allow several classes. One value a slice."""
    return -logits.log_softmax(1).masked_fill(~allowed, _EXCLUDED).logsumexp(1)


def training_loss(network: Net, batch: Batch, smoothing: float, teacher: Net | None) -> Tensor:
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

        if outputs.lesions is None:
            return loss.mean()
        if teacher and taught and taught.lesions:
            wanted = functional.linear(taught.features, *teacher.linear_head()).detach()
            loss = (loss + _divergence(logits / _SOFTENING, wanted / _SOFTENING) * _SOFTENING**2) / 2
            loss = loss + _CELL_WEIGHT * _cell_loss(outputs.lesions, taught.lesions)

        known = ~batch.holds_brain.isnan()
        target = batch.holds_brain.nan_to_num()
        brain = functional.binary_cross_entropy_with_logits(outputs.lesions.brain_logit, target, reduction="none")
        boxed = ~batch.boxes[:, 0].isnan()
        total = (loss + _BRAIN_WEIGHT * known * brain).sum()
        maps = _map_loss(outputs.lesions.map_logits[boxed], batch.boxes[boxed])
        return (total + _MAP_WEIGHT * maps.sum()) / len(loss)


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    return functional.kl_div(logits.log_softmax(1), wanted.log_softmax(1), reduction="none", log_target=True).sum(1)


def _cell_loss(outputs: Lesions, taught: Lesions) -> Tensor:
    """Match the teacher's features: half the weight is spread evenly, and half lies where its map points."""
    attention = taught.map_logits.flatten(1).softmax(1).view_as(taught.map_logits)
    weights = functional.avg_pool2d(attention, 2, divisor_override=1) + 4 / attention[0].numel()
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
