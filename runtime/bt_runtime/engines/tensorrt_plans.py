"""Build TensorRT engines ("plans") with either `tensorrt` or `tensorrt-rtx`, and keep them on disk."""

import hashlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from bt_runtime import __version__
from bt_runtime.engines.base import default_cache_dir
from bt_runtime.errors import EngineError
from bt_runtime.model import INPUT, Model
from bt_runtime.support import atomic_write

MAX_BATCH = 32
_RTX = "tensorrt_rtx"
_DIGEST_BYTES = 32


def is_rtx(trt: Any) -> bool:
    """That package builds without a GPU, and compiles its kernels when it runs."""
    return bool(trt.__name__ == _RTX)


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process."""

    class LastError(trt.ILogger):  # type: ignore[misc]
        message = "no reason given"

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                self.message = " ".join(message.split())[:300]

    return LastError()


def checked(trt: Any, result: Any, what: str) -> Any:
    """TensorRT reports failure by returning None or False."""
    if result is None or result is False:
        raise EngineError(f"TensorRT failed to {what}: {logger(trt).message}")
    return result


def build(trt: Any, model: Model, capability: int | None) -> bytes:
    """The precision is the file's own. `tensorrt-rtx` builds for this compute capability, or for its default ones."""
    builder = checked(trt, trt.Builder(logger(trt)), "start")
    strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = checked(trt, builder.create_network(strongly_typed), "create a network")
    parser = trt.OnnxParser(network, logger(trt))
    if not parser.parse(model.data):
        raise EngineError(f"TensorRT can't parse {model.source}: {parser.get_error(0).desc()}")
    config = checked(trt, builder.create_builder_config(), "create a configuration")
    config.clear_flag(trt.BuilderFlag.TF32)  # it can flip a nearest neighbour or a tree's split
    if is_rtx(trt):
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or its runs can't be captured
    if capability and is_rtx(trt):
        config.num_compute_capabilities = 1
        target = getattr(trt.ComputeCapability, f"SM{capability}")
        checked(trt, config.set_compute_capability(target, 0), "target this GPU")
    profile, shape = checked(trt, builder.create_optimization_profile(), "create a profile"), model.info.input_shape
    profile.set_shape(INPUT, (1, *shape), (MAX_BATCH // 2, *shape), (MAX_BATCH, *shape))
    checked(trt, config.add_optimization_profile(profile) >= 0, "take the batch profile")
    return bytes(checked(trt, builder.build_serialized_network(network, config), f"build {model.source}"))


class PlanCache:
    """One file for each model, GPU (or none), and version of the library and of bt-edge."""

    def __init__(self, trt: Any, model: Model, folder: Path | None) -> None:
        self._folder = folder or default_cache_dir()
        self._key = (model.checksum, trt.__name__, trt.__version__, MAX_BATCH, __version__)

    def stored(self, gpu: str) -> Iterator[bytes]:
        """The plans that may suit, except damaged ones, which TensorRT could crash on."""
        for path in (self._path(gpu), self._path(None)):
            if os.path.isfile(path) and os.access(path, os.R_OK):
                data = path.read_bytes()
                if hashlib.sha256(plan := data[_DIGEST_BYTES:]).digest() == data[:_DIGEST_BYTES]:
                    yield plan

    def store(self, gpu: str | None, plan: bytes) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # a plan is code
        with atomic_write(path := self._path(gpu)) as stream:
            stream.write(hashlib.sha256(plan).digest() + plan)
        return path

    def _path(self, gpu: str | None) -> Path:
        return self._folder / f"{hashlib.sha256(repr((*self._key, gpu)).encode()).hexdigest()[:32]}.plan"
