"""The optimiser, the learning rate, the image size and the end of a run. All follow from the step and the history."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import nn, optim

from bt_export.recipes.tables import Schedule

History = Sequence[dict[str, float]]  # one record an epoch

_WARM_UP_SHARE = 0.08
_GROWTH = (0.55, 0.85)  # the shares of the run between which the images grow to their full size
_OPTIMISERS: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": partial(optim.AdamW, fused=True),
    "adam": partial(optim.Adam, fused=True),
    "adamax": optim.Adamax,
    "sgd": partial(optim.SGD, momentum=0.9),
    "rmsprop": partial(optim.RMSprop, alpha=0.9),
}


def new_optimiser(network: nn.Module, schedule: Schedule) -> optim.Optimizer:
    trained = [values for values in network.parameters() if values.requires_grad]
    decayed, others = ([values for values in trained if (values.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": decayed, "weight_decay": schedule.weight_decay}, {"params": others, "weight_decay": 0}]
    return _OPTIMISERS[schedule.optimiser](groups)


def learning_rate(schedule: Schedule, progress: float, history: History) -> float:
    rate = schedule.learning_rate
    if schedule.plateau_epochs:
        waits = (epochs_since_best(history[: epoch + 1]) for epoch in range(len(history)))
        rate *= schedule.plateau_factor ** sum(wait > 0 and wait % schedule.plateau_epochs == 0 for wait in waits)
    if not schedule.one_cycle:
        return rate
    if progress < _WARM_UP_SHARE:
        return rate * progress / _WARM_UP_SHARE
    cosine = math.cos(math.pi * (progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))
    return rate * max(schedule.final_rate_share, (1 + cosine) / 2)


def image_scale(schedule: Schedule, progress: float) -> float:
    grown = (progress - _GROWTH[0]) / (_GROWTH[1] - _GROWTH[0])
    return 1.0 if grown >= 1 else schedule.start_scale + (1 - schedule.start_scale) * max(grown, 0)


def epochs_since_best(history: History) -> int:
    losses = [record["validation_loss"] for record in history]
    return len(losses) - 1 - losses.index(min(losses)) if losses else 0


def is_finished(schedule: Schedule, history: History) -> bool:
    return len(history) >= schedule.epochs or 0 < schedule.stop_epochs <= epochs_since_best(history)
