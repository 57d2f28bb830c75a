"""The one training loop: averaged weights, and a checkpoint after every epoch."""

import copy
import logging
import math
import time
from functools import partial
from typing import Any

import cv2
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from tqdm import tqdm

from bt_export.data.dataset import Slices
from bt_export.errors import RunError
from bt_export.networks.base import Net
from bt_export.training.batches import Batch, Batches
from bt_export.training.distillation import load_teacher, take_last_layers
from bt_export.training.loss import label_loss, training_loss
from bt_export.training.memory import kept_memory
from bt_export.training.run import Data, Run
from bt_export.training.schedule import epochs_since_best, image_scale, is_finished, learning_rate, new_optimiser
from bt_export.training.weights import load_weights
from bt_runtime.support import usable_cores

log = logging.getLogger(__name__)

_NORM_SLICES = 128
_MOST_WORKERS = 16
_VALIDATION_BATCH = {"cpu": 8, "cuda": 64}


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
    if teacher := load_teacher(run.plan, data):
        if state is None:
            take_last_layers(network, teacher)
        teacher.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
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
    if not schedule.epochs:  # the pretrained weights are the result
        save()
    while not is_finished(schedule, history):
        epoch, started = len(history), time.monotonic()
        torch.manual_seed(seed + 1000 * (epoch + 1))
        steps = range(epoch * batches.per_epoch, (epoch + 1) * batches.per_epoch)
        bar = tqdm(_loader(batches, steps, device), f"epoch {epoch + 1}/{schedule.epochs}", disable=None, leave=False)
        # These stay on the device until the epoch ends, as reading one makes the CPU wait for the GPU.
        total = torch.zeros((), dtype=torch.float64, device=device)
        shown_slabs, probabilities = [], []
        for step, batch in zip(steps, bar, strict=True):
            progress = (step + 0.5) / len(batches)
            network.scale = averaged.scale = image_scale(schedule, progress)
            optimiser.param_groups[0]["lr"] = optimiser.param_groups[1]["lr"] = learning_rate(
                schedule, progress, history
            )
            on_device = Batch(*(v.to(device, non_blocking=True) for v in batch))
            with torch.autocast(device.type, torch.bfloat16, enabled=schedule.bfloat16):
                loss = training_loss(network, on_device, schedule.label_smoothing, teacher)
            optimiser.zero_grad()
            loss.total.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 5.0, foreach=True)
            optimiser.step()
            get_ema_multi_avg_fn(1 - 1 / max(1, schedule.averaged_share * step))(*weights, None)
            total += loss.total.detach()
            shown_slabs.append(batch.clear_slabs.clone())  # a worker's tensor holds a file open
            probabilities.append(loss.lesion_probabilities)
        batches.renew_false_alarms(torch.cat(shown_slabs).numpy(), torch.cat(probabilities).cpu().numpy())
        if not total.isfinite():
            raise RunError("the loss is no longer finite; train again with a lower schedule.learning_rate")
        scores = {"training_loss": total.item() / len(steps)} | _validate(averaged, data.validation, device)
        history.append(scores | {"seconds": time.monotonic() - started})
        if schedule.stop_epochs and not epochs_since_best(history):
            best = copy.deepcopy(averaged.state_dict())
        save()
        shown = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in history[-1].items())
        log.info("epoch %d/%d: %s", epoch + 1, schedule.epochs, shown)


def _loader(batches: Batches, steps: range, device: torch.device) -> DataLoader[Batch]:
    """For a GPU, the other cores make the batches. On a CPU, such workers would only take cores away."""
    if device.type == "cpu":
        return DataLoader(batches, batch_size=None, sampler=steps)
    cv2.setNumThreads(0)  # before the workers fork, which OpenCV's threads don't survive
    workers = min(_MOST_WORKERS, usable_cores() - 1)
    return DataLoader(
        batches, batch_size=None, sampler=steps, num_workers=workers, pin_memory=True, worker_init_fn=_use_one_core
    )


def _use_one_core(_worker: int) -> None:
    threadpool_limits(1)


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
    count, logits = _VALIDATION_BATCH[device.type], torch.empty(slices.allowed.shape)
    for batch, its_logits in zip(torch.from_numpy(slices.images).split(count), logits.split(count), strict=True):
        its_logits[:] = network.logits(network(batch.to(device)))
    allowed = torch.from_numpy(slices.allowed)
    return {
        "validation_loss": label_loss(logits, allowed).mean().item(),
        "validation_accuracy": allowed.gather(1, logits.argmax(1, keepdim=True)).float().mean().item(),
    }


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
