"""What the machine says about itself. Whatever it doesn't report is None."""

import os
import platform
import re
import resource
import shutil
import subprocess
import threading
import time
from importlib.metadata import distributions
from pathlib import Path
from statistics import fmean

from bt_runtime.support import read_text, usable_cores

_LIBRARIES = re.compile(r"bt.edge|onnxruntime|openvino|opencv.*|tensorrt(.rtx)?")
_SETS = r"\b(avx2|avx512f|avx512_vnni|avx512_bf16|avx_vnni|amx_int8|asimd|asimddp|i8mm)\b"
_SAMPLE_SECONDS = 0.25


def machine() -> dict[str, str]:
    cpu = read_text(Path("/proc/cpuinfo"))
    name = next(iter(re.findall(r"^(?:model name|Model)\s*: (.*)", cpu, re.MULTILINE)), platform.machine())
    sets = ", ".join(sorted(set(re.findall(_SETS, cpu)))) or platform.machine()
    versions = sorted({f"{one.name} {one.version}" for one in distributions() if _LIBRARIES.fullmatch(one.name or "")})
    memory_gb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    found = {
        "cpu": f"{name}, {usable_cores()} usable cores ({sets}), {memory_gb:.0f} GB",
        "gpu": ", ".join(row[0] for row in _nvidia("--query-gpu=name")),
        "software": ", ".join([f"Python {platform.python_version()}", *versions]),
    }
    return {key: value for key, value in found.items() if value}


def memory_mb(key: str) -> float:
    """`VmHWM` is the peak. On Linux, getrusage would report the parent's if that is higher."""
    found = re.findall(rf"{key}:\s*(\d+)", read_text(Path("/proc/self/status")))
    return round((1024 * int(found[0]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 1e6, 1)


def gpu_memory_mb() -> float | None:
    ours = [row[1] for row in _nvidia("--query-compute-apps=pid,used_memory") if row[0] == str(os.getpid())]
    return round(sum(mebibytes) * 2**20 / 1e6, 1) if (mebibytes := _numbers(ours)) else None


def heat(root: Path = Path("/sys")) -> dict[str, float | None]:
    clocks = _numbers(list(map(read_text, root.glob("devices/system/cpu/cpu*/cpufreq/scaling_cur_freq"))))
    degrees = _numbers(list(map(read_text, root.glob("class/thermal/thermal_zone*/temp"))))
    return {
        "MHz": round(fmean(clocks) / 1000) if clocks else None,
        "°C": round(max(degrees) / 1000, 1) if degrees else None,
    }


class PowerMeter:
    """Mean watts while it is open: the CPU packages' counters, plus NVIDIA's cards or a Jetson's input rail."""

    def __init__(self, root: Path = Path("/sys")) -> None:
        self._packages = [
            one for one in root.glob("class/powercap/intel-rapl:?") if "package" in read_text(one / "name")
        ]
        self._rails = [one.parent for one in root.glob("class/hwmon/*/in1_label") if "VDD_IN" in read_text(one)]
        self._samples: list[float] = []
        self._closed, self._sampler = threading.Event(), threading.Thread(target=self._sample)
        self.watts: float | None = None

    def __enter__(self) -> "PowerMeter":
        self._started, self._before = time.perf_counter(), self._counters("energy_uj")
        if self._rails or shutil.which("nvidia-smi"):
            self._sampler.start()
        return self

    def __exit__(self, *_error: object) -> None:
        seconds, counters = (
            time.perf_counter() - self._started,
            (self._counters(n) for n in ("energy_uj", "max_energy_range_uj")),
        )
        parts = [
            (now - before) % wrap / 1e6 / seconds for before, now, wrap in zip(self._before, *counters, strict=False)
        ]
        self._closed.set()
        if self._sampler.ident:
            self._sampler.join()
        parts += [fmean(self._samples)] if self._samples else []
        self.watts = round(sum(parts), 1) if parts else None

    def _counters(self, name: str) -> list[float]:
        return _numbers([read_text(package / name) for package in self._packages])

    def _sample(self) -> None:
        while True:
            rails = [
                _numbers([read_text(rail / name) for name in ("in1_input", "curr1_input")]) for rail in self._rails
            ]
            watts = [one[0] * one[1] / 1e6 for one in rails if len(one) == 2]
            if watts := watts or _numbers([row[0] for row in _nvidia("--query-gpu=power.draw")]):
                self._samples.append(sum(watts))
            if self._closed.wait(_SAMPLE_SECONDS):
                return


def _nvidia(query: str) -> list[list[str]]:
    if not shutil.which("nvidia-smi"):
        return []
    done = subprocess.run(["nvidia-smi", query, "--format=csv,noheader,nounits"], capture_output=True, text=True)
    return [line.split(", ") for line in done.stdout.splitlines()] if done.returncode == 0 else []


def _numbers(texts: list[str]) -> list[float]:
    return [float(text) for text in texts if re.fullmatch(r"\s*-?\d+(\.\d+)?\s*", text)]
