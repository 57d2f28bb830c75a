"""The one training loop: averaged weights, and a checkpoint after every epoch."""

import copy
import logging
import math
import os
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from tqdm import tqdm

from bt_export.data.dataset import Slices
from bt_export.errors import RunError
from bt_export.networks.base import Net
from bt_export.training.batches import UNKNOWN, Batch, Batches
from bt_export.training.loss import label_loss, training_loss
from bt_export.training.memory import kept_memory
from bt_export.training.run import Data, Run
from bt_export.training.schedule import epochs_since_best, image_scale, is_finished, learning_rate, new_optimiser
from bt_export.training.weights import load_weights

log = logging.getLogger(__name__)

_NORM_SLICES = 128


@kept_memory()
def train(run: Run, device_name: str = "auto", data: Data | None = None) -> None:
    """Train to the end of the schedule, from the run's checkpoint if it has one."""
    device, schedule, seed = choose_device(device_name), run.plan.recipe.schedule, run.plan.seed
    data = data or run.load_data()
    state = run.load_checkpoint(data)
    torch.manual_seed(seed)
    network = run.new_network(data, load_weights=state is None and not run.plan.start_from)
    if state is None and run.plan.start_from:
        load_weights(network, data.classes, run.plan.start_from)
    teacher = _teacher(run, data, device)
    if teacher and state is None:  # the student learns the teacher's features, so its last layers fit them already
        network.load_state_dict(
            {k: v for k, v in teacher.state_dict().items() if not k.startswith("trunk.")}, strict=False
        )
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    averaged = copy.deepcopy(network).eval()
    if schedule.bfloat16 and device.type == "cpu":
        _keep_depthwise_in_float(network)
    optimiser = new_optimiser(network, schedule)
    parts: dict[str, Any] = {"network": network, "averaged": averaged, "optimiser": optimiser}
    history, best = (state["history"], state.get("best")) if state else ([], None)
    if state:
        log.info("resuming after epoch %d of %d", len(history), schedule.epochs)
        for name, part in parts.items():
            part.load_state_dict(state[name])

    batches = Batches(data.training, data.training_series, run.plan.recipe, data.background, seed)
    if state and "false_alarms" in state:
        batches.false_alarms = state["false_alarms"].numpy()
    if state is None and run.plan.recipe.network.kind == "mask" and schedule.epochs and not run.plan.start_from:
        _measure_frozen_norms(network, data.training, device)
        averaged.load_state_dict(network.state_dict())

    def save() -> None:
        weights = {name: part.state_dict() for name, part in parts.items()}
        false_alarms = torch.from_numpy(batches.false_alarms)
        run.save_checkpoint(data, weights | {"history": history, "best": best, "false_alarms": false_alarms})

    weights = [[v for v in model.state_dict().values() if v.is_floating_point()] for model in (averaged, network)]
    workers = min(8, (os.cpu_count() or 1) - 1) if device.type == "cuda" else 0  # on a CPU they only take cores away
    if not schedule.epochs:  # the pretrained weights are the result
        save()
    while not is_finished(schedule, history):
        epoch, started, total = len(history), time.monotonic(), 0.0
        torch.manual_seed(seed + 1000 * (epoch + 1))
        steps = range(epoch * batches.per_epoch, (epoch + 1) * batches.per_epoch)
        loader = DataLoader(batches, batch_size=None, sampler=steps, num_workers=workers)
        bar = tqdm(loader, f"epoch {epoch + 1}/{schedule.epochs}", disable=None, leave=False)
        false_alarms = batches.false_alarms.copy()
        for step, batch in zip(steps, bar, strict=True):
            progress = (step + 0.5) / len(batches)
            network.scale = averaged.scale = image_scale(schedule, progress)
            optimiser.param_groups[0]["lr"] = optimiser.param_groups[1]["lr"] = learning_rate(
                schedule, progress, history
            )
            with torch.autocast(device.type, torch.bfloat16, enabled=schedule.bfloat16):
                loss = training_loss(network, Batch(*(v.to(device) for v in batch)), schedule.label_smoothing, teacher)
            optimiser.zero_grad()
            loss.total.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 5.0, foreach=True)
            optimiser.step()
            get_ema_multi_avg_fn(1 - 1 / max(1, schedule.averaged_share * step))(*weights, None)
            total += loss.total.item()
            is_clear = batch.clear_slabs != UNKNOWN
            false_alarms[batch.clear_slabs[is_clear].numpy()] = loss.lesion_probabilities.cpu()[is_clear].numpy()
        batches.false_alarms = false_alarms
        if not math.isfinite(total):
            raise RunError("the loss is no longer finite; train again with a lower schedule.learning_rate")
        scores = {"training_loss": total / len(steps)} | _validate(averaged, data.validation, device)
        history.append(scores | {"seconds": time.monotonic() - started})
        if schedule.stop_epochs and not epochs_since_best(history):
            best = copy.deepcopy(averaged.state_dict())
        save()
        shown = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in history[-1].items())
        log.info("epoch %d/%d: %s", epoch + 1, schedule.epochs, shown)


@torch.no_grad()
def _measure_frozen_norms(network: Net, slices: Slices, device: torch.device) -> None:
    """Frozen layers keep their weights, but their statistics are of photographs in other units: take the scans'."""
    frozen = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d) and not layer.training]
    if not frozen:
        return
    for layer in frozen:
        layer.train().momentum = 1.0
    network(torch.from_numpy(slices.images[:: math.ceil(len(slices) / _NORM_SLICES)]).to(device))
    network.train()


@torch.no_grad()
def _validate(network: Net, slices: Slices, device: torch.device) -> dict[str, float]:
    slices = slices[slices.scored()]
    batches, head = torch.from_numpy(slices.images).split(8), network.linear_head()
    logits = torch.empty(slices.allowed.shape)
    for batch, its_logits in zip(batches, logits.split(8), strict=True):
        its_logits[:] = functional.linear(network(batch.to(device)).features, *head)
    allowed = torch.from_numpy(slices.allowed)
    return {
        "validation_loss": label_loss(logits, allowed).mean().item(),
        "validation_accuracy": allowed.gather(1, logits.argmax(1, keepdim=True)).float().mean().item(),
    }


def _teacher(run: Run, data: Data, device: torch.device) -> Net | None:
    if run.plan.teacher is None:
        return None
    other = Run.open(run.plan.teacher)
    # On any other split, the teacher would have seen the student's validation slices.
    ours, theirs = (
        (
            p.data,
            p.split,
            p.held_out,
            p.validation_fold,
            p.validation_sites,
            p.seed,
            p.recipe.network.size,
            p.recipe.network.width,
        )
        for p in (run.plan, other.plan)
    )
    if ours != theirs:
        raise RunError("a teacher needs its student's data, split, seed, network.size and network.width")
    if {run.plan.recipe.network.kind, other.plan.recipe.network.kind} not in ({"mask"}, {"lesion"}):
        raise RunError("a teacher and its student both need network.kind = 'mask', or both 'lesion'")
    teacher = other.trained_network(data).requires_grad_(False)
    return teacher.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def choose_device(name: str) -> torch.device:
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
