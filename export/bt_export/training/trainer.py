"""The one training loop: AdamW, one cycle, averaged weights, and a checkpoint after every epoch."""

import copy
import logging
import math
import os
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from tqdm import tqdm

from bt_export.data.dataset import Slices
from bt_export.errors import RunError
from bt_export.network import LesionNet, Outputs
from bt_export.run import Data, Run
from bt_export.training.batches import Batch, Batches
from bt_export.training.loss import label_loss, training_loss

log = logging.getLogger(__name__)

_WARM_UP_SHARE = 0.08


def train(run: Run, device_name: str = "auto") -> None:
    """Train to the end of the schedule, from the run's checkpoint if it has one."""
    device, schedule, seed = _device(device_name), run.plan.recipe.schedule, run.plan.seed
    data = run.load_data()
    state = run.load_checkpoint(data)
    torch.manual_seed(seed)
    network = run.new_network(data, load_weights=state is None)
    teacher = _teacher(run, data, device)
    if teacher and state is None:  # the student learns the teacher's features, so its last layers fit them already
        network.load_state_dict(
            {k: v for k, v in teacher.state_dict().items() if not k.startswith("trunk.")}, strict=False
        )
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    averaged = copy.deepcopy(network).eval()
    if schedule.bfloat16 and device.type == "cpu":
        _keep_depthwise_in_float(network)
    decayed, others = ([p for p in network.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    optimiser = torch.optim.AdamW(
        [{"params": decayed, "weight_decay": schedule.weight_decay}, {"params": others, "weight_decay": 0}], fused=True
    )
    parts: dict[str, Any] = {"network": network, "averaged": averaged, "optimiser": optimiser}
    history = state["history"] if state else []
    if state:
        log.info("resuming after epoch %d of %d", len(history), schedule.epochs)
        for name, part in parts.items():
            part.load_state_dict(state[name])

    batches = Batches(data.training, run.plan.recipe, data.background, seed)
    weights = [[v for v in model.state_dict().values() if v.is_floating_point()] for model in (averaged, network)]
    workers = min(8, (os.cpu_count() or 1) - 1) if device.type == "cuda" else 0  # on a CPU they only take cores away
    for epoch in range(len(history), schedule.epochs):
        started, total = time.monotonic(), 0.0
        torch.manual_seed(seed + 1000 * (epoch + 1))
        steps = range(epoch * batches.per_epoch, (epoch + 1) * batches.per_epoch)
        loader = DataLoader(batches, batch_size=None, sampler=steps, num_workers=workers)
        bar = tqdm(loader, f"epoch {epoch + 1}/{schedule.epochs}", disable=None, leave=False)
        for step, batch in zip(steps, bar, strict=True):
            for group in optimiser.param_groups:
                group["lr"] = schedule.learning_rate * _one_cycle(
                    (step + 0.5) / len(batches), schedule.final_rate_share
                )
            with torch.autocast(device.type, torch.bfloat16, enabled=schedule.bfloat16):
                loss = training_loss(network, Batch(*(v.to(device) for v in batch)), schedule.label_smoothing, teacher)
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 5.0, foreach=True)
            optimiser.step()
            get_ema_multi_avg_fn(1 - 1 / max(1, schedule.averaged_share * step))(*weights, None)
            total += loss.item()
        if not math.isfinite(total):
            raise RunError("the loss is no longer finite; train again with a lower schedule.learning_rate")
        scores = {"training_loss": total / len(steps)} | _validate(averaged, data.validation)
        history.append(scores | {"seconds": time.monotonic() - started})
        run.save_checkpoint(data, {name: part.state_dict() for name, part in parts.items()} | {"history": history})
        shown = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in history[-1].items())
        log.info("epoch %d/%d: %s", epoch + 1, schedule.epochs, shown)


@torch.no_grad()
def infer(network: LesionNet, images: NDArray[np.uint8]) -> Outputs:
    device = next(network.parameters()).device
    parts = [network(batch.to(device)) for batch in torch.from_numpy(images).split(32)]
    return Outputs(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))


@torch.no_grad()
def _validate(network: LesionNet, slices: Slices) -> dict[str, float]:
    slices = slices[slices.scored()]
    logits = functional.linear(infer(network, slices.images).features, *(v.cpu() for v in network.linear_head()))
    allowed = torch.from_numpy(slices.allowed)
    return {
        "validation_loss": label_loss(logits, allowed).mean().item(),
        "validation_accuracy": allowed.gather(1, logits.argmax(1, keepdim=True)).float().mean().item(),
    }


def _teacher(run: Run, data: Data, device: torch.device) -> LesionNet | None:
    if run.plan.teacher is None:
        return None
    other = Run.open(run.plan.teacher)
    # On any other split, the teacher would have seen the student's validation slices.
    ours, theirs = (
        (p.data, p.validation_fold, p.seed, p.recipe.network.size, p.recipe.network.width)
        for p in (run.plan, other.plan)
    )
    if ours != theirs:
        raise RunError("a teacher needs its student's data, validation fold, seed, network.size and network.width")
    teacher = other.trained_network(data).requires_grad_(False)
    return teacher.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def _one_cycle(progress: float, floor: float) -> float:
    if progress < _WARM_UP_SHARE:
        return progress / _WARM_UP_SHARE
    return max(floor, (1 + math.cos(math.pi * (progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))) / 2)


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise RunError("--device cuda was asked for, but torch finds no CUDA device")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _keep_depthwise_in_float(network: nn.Module) -> None:
    """On a CPU, the bfloat16 gradient of a depthwise convolution is up to ten times slower than the float one."""

    def in_float(layer: nn.Conv2d, values: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return type(layer).forward(layer, values.float()).to(values.dtype)

    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1:
            layer.forward = partial(in_float, layer)  # type: ignore[method-assign]
