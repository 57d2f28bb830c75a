"""Whether this machine has an NVIDIA GPU, and what that GPU needs installed. Nothing here loads a driver."""

import os
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from bt_runtime.engines.tensorrt_plans import is_rtx
from bt_runtime.errors import UnavailableError, missing_extra
from bt_runtime.support import read_text

ROOT = Path("/")
_NVIDIA, _DISPLAY = "0x10de", "0x03"  # PCI's vendor and class
_TURING = 75  # the oldest compute capability that TensorRT runs on
_CUDA_13 = 13000  # as the driver gives its version


def is_jetson() -> bool:
    return os.path.exists(ROOT / "etc/nv_tegra_release")


def has_nvidia_gpu() -> bool:
    """Whether one is there, even without a driver or the right to open it. One that the user hid doesn't count."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    cards = (one.parent for one in ROOT.glob("sys/bus/pci/devices/*/class") if read_text(one).startswith(_DISPLAY))
    return is_jetson() or any(read_text(card / "vendor").startswith(_NVIDIA) for card in cards)


def not_installed(what: str) -> str:
    """The message for a missing part of the TensorRT engine."""
    if is_jetson():
        return f"{missing_extra(what, 'jetson')}, in an environment that was made with --system-site-packages"
    return f"{missing_extra(what, 'tensorrt-rtx')} for an RTX 30 or later, and with [tensorrt] for other GPUs"


def check_fits(trt: Any, name: str, capability: int, cuda_version: int) -> None:
    """Raises `UnavailableError` if this library can't use that GPU and its driver. 86 is compute capability 8.6."""
    gpu = f"{name} (compute capability {capability / 10})"
    if is_rtx(trt) and capability < _TURING:
        raise UnavailableError(f"the {gpu} is too old for TensorRT, which needs {_TURING / 10}; use the CPU")
    # For Turing it has no FP32 matrix product, which every model ends in.
    if is_rtx(trt) and (capability == _TURING or not hasattr(trt.ComputeCapability, f"SM{capability}")):
        advice = not_installed("tensorrt") if is_jetson() else missing_extra("tensorrt", "tensorrt")
        raise UnavailableError(f"tensorrt-rtx can't build for the {gpu}, and {advice}")
    if cuda_version < _CUDA_13 and any(distributions(name=f"{trt.__name__}_cu13")):
        raise UnavailableError(
            f"{trt.__name__} is built for CUDA 13, but the driver of the {name} has only CUDA "
            f"{cuda_version // 1000}.{cuda_version % 1000 // 10}; install NVIDIA's driver 580 or later"
        )
