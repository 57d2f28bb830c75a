"""The few CUDA driver calls that the TensorRT engine needs, each with its status checked."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bt_runtime.engines import nvidia
from bt_runtime.errors import EngineError, UnavailableError, first_line

_NO_ACCESS = (
    "install NVIDIA's driver 580 or later (on a Jetson, JetPack 6), put this user in the groups video and render, "
    "and give a service the drop-in gpu.conf"
)


class Gpu:
    """One device's primary context, and everything allocated in it."""

    def __init__(self, number: str | None) -> None:
        if not (number or "0").isdecimal():
            raise UnavailableError(f"TensorRT has no device {number}; give a GPU's number, from 0")
        try:
            self.driver = import_module("cuda.bindings.driver")
        except ImportError as error:
            raise UnavailableError(nvidia.not_installed("cuda-bindings")) from error
        try:
            self.call("cuInit", 0)
            device = self.call("cuDeviceGet", int(number or 0))
        except (EngineError, RuntimeError) as error:  # the latter: no driver library
            advice = f"; {_NO_ACCESS}" if nvidia.has_nvidia_gpu() else ""
            raise UnavailableError(
                f"TensorRT needs an NVIDIA GPU and its driver, and found none: {first_line(error)}{advice}"
            ) from error
        self.name: str = self.call("cuDeviceGetName", 128, device).partition(b"\0")[0].decode()
        kinds = self.driver.CUdevice_attribute
        major = self.call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self.call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.capability: int = 10 * major + minor
        self.cuda_version: int = self.call("cuDriverGetVersion")
        self._context = self.call("cuDevicePrimaryCtxRetain", device)
        self._owned = ExitStack()
        self._owned.callback(self.driver.cuDevicePrimaryCtxRelease, device)
        self.enter()

    def call(self, function: str, *arguments: Any) -> Any:
        status, *values = getattr(self.driver, function)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise EngineError(f"{function} failed with {status.name}")
        return values[0] if values else None

    def enter(self) -> None:
        """Make this the calling thread's context."""
        self.call("cuCtxSetCurrent", self._context)

    def close(self) -> None:
        self._owned.close()

    def new_stream(self) -> Any:
        return self._own(
            "cuStreamDestroy", self.call("cuStreamCreate", self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        )

    def device_memory(self, size: int) -> int:
        return int(self._own("cuMemFree", self.call("cuMemAlloc", max(size, 1))))

    def pinned_array(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        address = self._own("cuMemFreeHost", self.call("cuMemHostAlloc", size, 0))
        memory = memoryview((ctypes.c_ubyte * size).from_address(int(address)))
        array = np.frombuffer(memory, dtype).reshape(shape)
        array.fill(0)
        return array

    def capture(self, stream: Any, enqueue: Callable[[], None]) -> Any:
        """What `enqueue` puts on the stream, as a graph to launch; None if it can't be captured."""
        self.call("cuStreamBeginCapture", stream, self.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
            whole = True
        except EngineError:
            whole = False
        finally:
            status, graph = self.driver.cuStreamEndCapture(stream)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            return None
        self._own("cuGraphDestroy", graph)
        return self._own("cuGraphExecDestroy", self.call("cuGraphInstantiate", graph, 0)) if whole else None

    def _own(self, release: str, handle: Any) -> Any:
        self._owned.callback(getattr(self.driver, release), handle)
        return handle
