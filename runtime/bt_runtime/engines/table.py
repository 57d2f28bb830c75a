"""The table of engines. Each is one module with `load(model, settings)`, imported only when it is opened."""

import logging
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from bt_runtime.engines import nvidia, selftest
from bt_runtime.engines.base import Engine, Settings
from bt_runtime.errors import BtError, EngineError, UnavailableError, first_line, missing_extra
from bt_runtime.model import Model

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    packages: tuple[str, ...]  # any one of them will do
    precisions: tuple[str, ...]


# In the order that `auto` tries them. On a CPU, onnxruntime loads sooner, and OpenVINO runs heavy models faster.
ENGINES = {
    "tensorrt": _Entry(("tensorrt", "tensorrt_rtx"), ("fp16", "int8-symmetric", "fp32")),
    "onnxruntime": _Entry(("onnxruntime",), ("int8", "fp32", "fp16", "int8-symmetric")),
    "openvino": _Entry(("openvino",), ("int8", "fp32", "fp16", "int8-symmetric")),
}


def installed() -> list[str]:
    """The names of the engines whose packages are there."""
    return [name for name, entry in ENGINES.items() if any(map(find_spec, entry.packages))]


def choose_engine(backend: str, model: Model, settings: Settings) -> tuple[str, Engine]:
    """For "auto", the first that opens and passes the model's self-test. A named one is never swapped for another."""
    if backend != "auto":
        return backend, _open(backend, model, settings)
    faults: dict[str, EngineError] = {}
    for name in sorted(installed(), key=lambda name: model.info.is_heavy and name == "onnxruntime"):
        try:
            engine = _open(name, model, settings)
        except EngineError as error:
            faults[name] = error
        else:
            _say_why(name, faults, model, settings)
            return name, engine
    real = [fault for fault in faults.values() if not isinstance(fault, UnavailableError)]
    raise EngineError("; ".join(map(str, real or faults.values())))


def _say_why(chosen: str, faults: dict[str, EngineError], model: Model, settings: Settings) -> None:
    """Nobody should take the CPU's speed for their GPU's, or be left with an engine that is broken."""
    for name, fault in faults.items():
        if not isinstance(fault, UnavailableError):
            _warn_once(f"{name} is not used: {fault}")
    fault = faults.get("tensorrt", UnavailableError(nvidia.not_installed("TensorRT")))
    if chosen != "tensorrt" and isinstance(fault, UnavailableError) and not settings.device and nvidia.has_nvidia_gpu():
        is_cpu_model = model.info.precision not in ENGINES["tensorrt"].precisions
        advice = ". With --backend tensorrt, the default model is one that it runs" if is_cpu_model else ""
        _warn_once(f"the NVIDIA GPU is not used: {fault}{advice}")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def check_precision(name: str, model: Model) -> None:
    """Raises `UnavailableError` unless the named engine runs the model's precision."""
    if model.info.precision not in (known := ENGINES[name].precisions):
        raise UnavailableError(
            f"{name} can't run {model.info.name} in {model.info.precision}; it runs {', '.join(known)}"
        )


def _open(name: str, model: Model, settings: Settings) -> Engine:
    if name not in ENGINES:
        raise EngineError(f"no engine {name!r}; expected auto or one of: {', '.join(ENGINES)}")
    check_precision(name, model)
    if not any(map(find_spec, ENGINES[name].packages)):
        raise UnavailableError(nvidia.not_installed(name) if name == "tensorrt" else missing_extra(name, name))
    try:
        engine: Engine = import_module(f"{__package__}.{name}").load(model, settings)
        if model.info.self_test:
            selftest.check(engine, model.info.self_test)
    except BtError:
        raise
    except Exception as error:  # each library has error classes of its own
        raise EngineError(f"{name} can't load {model.source}: {first_line(error)}") from error
    return engine
