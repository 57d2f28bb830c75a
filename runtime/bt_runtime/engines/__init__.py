"""The three engines behind one protocol, and the device profile that chooses among them."""

from bt_runtime.engines.base import Engine, Mode, Outputs, Settings, default_cache_dir
from bt_runtime.engines.nvidia import has_nvidia_gpu
from bt_runtime.engines.profile import Profile, default_path, load_profile
from bt_runtime.engines.selftest import check_every_size, wrong_labels
from bt_runtime.engines.table import ENGINES, check_precision, choose_engine, installed

__all__ = [
    "ENGINES",
    "Engine",
    "Mode",
    "Outputs",
    "Profile",
    "Settings",
    "check_every_size",
    "check_precision",
    "choose_engine",
    "default_cache_dir",
    "default_path",
    "has_nvidia_gpu",
    "installed",
    "load_profile",
    "wrong_labels",
]
