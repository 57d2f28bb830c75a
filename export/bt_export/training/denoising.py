"""Train DnCNN on patches with added noise, distil the slim denoiser from it, and score both."""

import logging
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from safetensors.torch import save
from skimage.metrics import peak_signal_noise_ratio
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from bt_export.errors import RunError
from bt_export.networks.dncnn import SHAPES, Denoiser
from bt_export.recipes.tables import Schedule
from bt_export.training.run import Data, load_state, save_state
from bt_export.training.schedule import learning_rate, new_optimiser
from bt_export.training.trainer import choose_device
from bt_runtime.support import atomic_write, check_writable

log = logging.getLogger(__name__)

_PATCH, _BATCH = 40, 16
_MOST_NOISE = 25 / 255
_TEST_NOISES, _TEST_SLICES = (5, 15, 25), 48
_SAVE_STEPS = 200
_SLIM_REPEATS = 4  # its steps for each of the teacher's: it is that much cheaper


def train_denoisers(data: Data, gamma: float, folder: Path, steps: int, bfloat16: bool, device_name: str) -> None:
    """Both learn together, from the same patches, so the teacher's answers cost nothing more."""
    device, checkpoint = choose_device(device_name), folder / "denoisers.pt"
    schedule = Schedule(epochs=1, learning_rate=1e-3, weight_decay=0)
    torch.manual_seed(0)
    networks = torch.nn.ModuleDict({name: Denoiser(name) for name in SHAPES})
    networks.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimisers = {name: new_optimiser(network, schedule) for name, network in networks.items()}
    parts = {"networks": networks, **optimisers}
    plan, first = f"{data.digest()} {steps} {gamma}", 0
    check_writable(folder)
    if checkpoint.exists():
        state = load_state(checkpoint)
        if state["plan"] != plan:
            raise RunError(f"{folder} holds a run with other settings; repeat its command, or give another --output")
        first = state["step"]
        for name, part in parts.items():
            part.load_state_dict(state[name])  # type: ignore[attr-defined]

    def learn(name: str, noisy: Tensor, wanted: Tensor, rate: float) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            found: Tensor = networks[name].noise(noisy)  # type: ignore[operator]
        optimisers[name].zero_grad()
        for group in optimisers[name].param_groups:
            group["lr"] = rate
        (functional.mse_loss(found, wanted) * 1000).backward()
        optimisers[name].step()
        return found.detach()

    for step in trange(first, steps, disable=None, leave=False):
        rng, rate = np.random.default_rng(step), learning_rate(schedule, (step + 0.5) / steps, ())
        for repeat in range(_SLIM_REPEATS):
            noisy, noise = (values.to(device) for values in _patches(rng, data.training.images, gamma))
            learn("slim", noisy, noise if repeat else (noise + learn("full", noisy, noise, rate)) / 2, 2 * rate)
        if (step + 1) % _SAVE_STEPS == 0 or step + 1 == steps:
            saved = {name: part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]
            save_state(checkpoint, saved | {"plan": plan, "step": step + 1})
    for name, network in networks.cpu().half().items():
        with atomic_write(folder / f"dncnn-{name}.safetensors") as stream:
            stream.write(save({key: values.contiguous() for key, values in network.state_dict().items()}))
    held_out = np.random.default_rng(0).permutation(data.validation.images)[:_TEST_SLICES]
    for level in _TEST_NOISES:
        found = psnr_db(dict(networks.float().eval().items()), held_out, gamma, level)
        log.info("PSNR at noise %d: %s", level, ", ".join(f"{name} {value:.2f} dB" for name, value in found.items()))


@torch.no_grad()
def psnr_db(
    networks: dict[str, torch.nn.Module], images: NDArray[np.uint8], gamma: float, level: int
) -> dict[str, float]:
    """The mean over slices, with Gaussian noise of `level` grey levels added; also for the noisy slices themselves."""
    clean = torch.from_numpy(images[:, None, None] / np.float32(255)) ** gamma
    noisy = (clean + torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)) * level / 255).clamp(0, 1)
    return {
        name: float(
            np.mean(
                [
                    peak_signal_noise_ratio(a.numpy(), network(b).numpy(), data_range=1)
                    for a, b in zip(clean, noisy, strict=True)
                ]
            )
        )
        for name, network in ({"noisy": torch.nn.Identity()} | networks).items()
    }


def _patches(rng: Generator, images: NDArray[np.uint8], gamma: float) -> tuple[Tensor, Tensor]:
    """Noisy patches, and their noise."""
    corners = (rng.triangular(0, 0.5, 1, (_BATCH, 2)) * (images.shape[1] - _PATCH)).astype(int)
    cut = [images[rng.integers(len(images)), y : y + _PATCH, x : x + _PATCH] for y, x in corners]
    clean = (np.array([np.rot90(patch, int(rng.integers(4))) for patch in cut])[:, None] / 255) ** gamma
    noisy = (clean + rng.standard_normal(clean.shape) * rng.uniform(0, _MOST_NOISE, (_BATCH, 1, 1, 1))).clip(0, 1)
    return torch.tensor(noisy).float(), torch.tensor(noisy - clean).float()
