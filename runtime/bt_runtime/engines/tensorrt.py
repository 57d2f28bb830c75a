"""TensorRT on an NVIDIA GPU."""

import logging
import weakref
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bt_runtime.engines import check_precision, nvidia
from bt_runtime.engines import tensorrt_plans as plans
from bt_runtime.engines.base import Outputs, Settings
from bt_runtime.engines.cuda import Gpu
from bt_runtime.engines.tensorrt_plans import MAX_BATCH, checked
from bt_runtime.errors import EngineError, UnavailableError
from bt_runtime.model import INPUT, Model

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # between two runs of the same kernels


class _Lane:
    """A stream with its own buffers. One thread uses it at a time, and one lane's copies overlap another's compute."""

    def __init__(self, trt: Any, gpu: Gpu, engine: Any) -> None:
        self._trt, self._gpu, self._engine = trt, gpu, engine
        self._stream = gpu.new_stream()
        self._scratch = gpu.device_memory(engine.device_memory_size_v2)
        self._host: dict[str, NDArray[Any]] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape = (MAX_BATCH, *tuple(engine.get_tensor_shape(name))[1:])
            self._host[name] = gpu.pinned_array(shape, np.uint8 if name == INPUT else np.float32)
        self._device = {name: gpu.device_memory(array.nbytes) for name, array in self._host.items()}
        self._settings = _context_settings(trt, engine)
        self._outputs = [name for name in self._host if name != INPUT]
        # A captured graph fixes its context's shapes, so each batch size has both.
        self._by_size: dict[int, tuple[Any, Any]] = {}

    def run(self, images: NDArray[np.uint8]) -> Outputs:
        self._gpu.enter()
        count = len(images)
        size = 1 << (count - 1).bit_length()  # rounded up, to need few graphs
        self._host[INPUT][:count] = images
        if size not in self._by_size:
            context = self._new_context(size)
            self._by_size[size] = context, self._proven_graph(context, size)
        context, graph = self._by_size[size]
        if graph is None:
            self._enqueue(context, size)
        else:
            self._gpu.call("cuGraphLaunch", graph, self._stream)
        self._gpu.call("cuStreamSynchronize", self._stream)
        return {name: self._host[name][:count].copy() for name in self._outputs}

    def close(self) -> None:
        self._by_size.clear()
        self._settings.clear()
        self._engine = None

    def _proven_graph(self, context: Any, size: int) -> Any:
        """None unless it repeats an ordinary run. One that did nothing would give each scan the last one's answer."""
        self._enqueue(context, size)  # TensorRT also finishes setting up on this first run
        self._gpu.call("cuStreamSynchronize", self._stream)
        right = {name: array[:size].copy() for name, array in self._host.items()}
        if (graph := self._gpu.capture(self._stream, lambda: self._enqueue(context, size))) is None:
            log.warning("no CUDA graph can be captured for %d slices, so they run without one", size)
            return None

        # Leave nothing right anywhere: other images spoil the input and the layers' scratch memory, and NaN the rest.
        self._host[INPUT][:size] = ~right[INPUT]
        self._enqueue(context, size)
        self._gpu.call("cuStreamSynchronize", self._stream)
        for name in self._outputs:
            spoiled = self._host[name][:size]
            spoiled.fill(np.nan)
            self._gpu.call("cuMemcpyHtoDAsync", self._device[name], spoiled.ctypes.data, spoiled.nbytes, self._stream)
        self._gpu.call("cuStreamSynchronize", self._stream)
        self._host[INPUT][:size] = right[INPUT]
        self._gpu.call("cuGraphLaunch", graph, self._stream)
        self._gpu.call("cuStreamSynchronize", self._stream)
        if all(np.allclose(self._host[name][:size], right[name], _TOLERANCE, _TOLERANCE) for name in self._outputs):
            return graph
        log.warning("the captured CUDA graph for %d slices gives wrong answers, so they run without one", size)
        return None

    def _new_context(self, size: int) -> Any:
        trt = self._trt
        context = checked(trt, self._engine.create_execution_context(self._settings[0]), "create a context")
        context.set_device_memory(self._scratch, self._engine.device_memory_size_v2)
        checked(trt, context.set_input_shape(INPUT, self._host[INPUT][:size].shape), "set the batch size")
        for name, address in self._device.items():
            checked(trt, context.set_tensor_address(name, address), f"bind {name}")
        return context

    def _enqueue(self, context: Any, size: int) -> None:
        given = self._host[INPUT][:size]
        self._gpu.call("cuMemcpyHtoDAsync", self._device[INPUT], given.ctypes.data, given.nbytes, self._stream)
        checked(self._trt, context.execute_async_v3(int(self._stream)), "run")
        for name in self._outputs:
            taken = self._host[name][:size]
            self._gpu.call("cuMemcpyDtoHAsync", taken.ctypes.data, self._device[name], taken.nbytes, self._stream)


def _context_settings(trt: Any, engine: Any) -> list[Any]:
    """What a context is made from, and then what must outlive that."""
    strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
    if not plans.is_rtx(trt):
        return [strategy]
    config = checked(trt, engine.create_runtime_config(), "create a runtime configuration")
    config.set_execution_context_allocation_strategy(strategy)
    # By default it starts on slow stand-in kernels, and a captured graph would keep those for ever.
    config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    kernels = checked(trt, config.create_runtime_cache(), "create a kernel cache")
    checked(trt, config.set_runtime_cache(kernels), "share its kernels between contexts")
    return [config, kernels]


class TensorRt:
    batch_size = MAX_BATCH
    fixed_batch: int | None = None

    def __init__(self, model: Model, settings: Settings) -> None:
        gpu = Gpu(settings.device)
        lanes: list[_Lane] = []
        keep_alive: list[Any] = []
        weakref.finalize(self, _close, gpu, lanes, keep_alive)
        trt = _library()
        nvidia.check_fits(trt, gpu.name, gpu.capability, gpu.cuda_version)
        if model.info.series_part and not find_spec("onnx"):
            raise UnavailableError(nvidia.not_installed("onnx, which decides a series without onnxruntime,"))
        keep_alive.append(checked(trt, trt.Runtime(plans.logger(trt)), "start"))  # it must outlive its engine
        engine = _deserialised(trt, keep_alive[0], model, gpu, settings.cache_dir)
        self.streams = min(settings.threads, 2) if settings.mode == "throughput" else 1
        self._idle: SimpleQueue[_Lane] = SimpleQueue()
        for _ in range(self.streams):
            lanes.append(_Lane(trt, gpu, engine))
            self._idle.put(lanes[-1])
        self.description = f"{trt.__name__} {trt.__version__} on {gpu.name}"

    def run(self, images: NDArray[np.uint8]) -> Outputs:
        lane = self._idle.get()
        try:
            return lane.run(images)
        finally:
            self._idle.put(lane)


def build_ahead(model: Model, device: str | None, cache_dir: Path | None) -> Path:
    """Put the model's plan in the cache, and give its path."""
    check_precision("tensorrt", model)
    trt = _library()
    gpu = Gpu(device) if device or not plans.is_rtx(trt) else None
    try:
        if gpu:
            nvidia.check_fits(trt, gpu.name, gpu.capability, gpu.cuda_version)
        plan = plans.build(trt, model, gpu.capability if gpu else None)
    finally:
        if gpu:
            gpu.close()
    return plans.PlanCache(trt, model, cache_dir).store(gpu.name if gpu else None, plan)


def _library() -> Any:
    for name in ("tensorrt", "tensorrt_rtx"):
        if find_spec(name):
            return import_module(name)
    raise UnavailableError(nvidia.not_installed("TensorRT"))


def _deserialised(trt: Any, runtime: Any, model: Model, gpu: Gpu, cache_dir: Path | None) -> Any:
    cache = plans.PlanCache(trt, model, cache_dir)
    for plan in cache.stored(gpu.name):
        if (engine := runtime.deserialize_cuda_engine(plan)) is not None:
            return engine
    plan = plans.build(trt, model, gpu.capability)
    engine = checked(trt, runtime.deserialize_cuda_engine(plan), "load the engine that it built")
    try:
        cache.store(gpu.name, plan)
    except OSError as error:
        log.warning("the TensorRT engine can't be kept (%s), so each start will build it; give --cache-dir", error)
    return engine


def _close(gpu: Gpu, lanes: list[_Lane], keep_alive: list[Any]) -> None:
    """In the reverse order of making: contexts, engine, runtime, then memory."""
    with suppress(EngineError):
        gpu.enter()  # any thread may drop the last reference
    for lane in lanes:
        lane.close()
    keep_alive.clear()
    gpu.close()


load = TensorRt
