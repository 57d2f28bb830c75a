"""A strict stand-in for the CUDA driver and TensorRT's runtime. It computes with onnxruntime.

Work on a stream happens only when the stream is synchronised, memory is checked at every use, and each thread needs
the context set, so the mistakes that a GPU would punish now and then fail here every time.
"""

import ctypes
import enum
import itertools
import threading
from types import SimpleNamespace

import numpy as np
import onnxruntime

Status = enum.IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_OUT_OF_MEMORY": 2})


class Driver:
    CUresult = Status
    CUstream_flags = SimpleNamespace(CU_STREAM_NON_BLOCKING=1)
    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1)
    CUdevice_attribute = SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=1
    )
    capability, version, retained = (8, 6), 13000, 0

    def __init__(self):
        self.calls, self.failing, self.live, self.name = [], set(), {}, b"Stand-in GPU"
        self.capturing, self._handles, self._thread = {}, itertools.count(10), threading.local()

    def __getattr__(self, function):
        work = object.__getattribute__(self, f"_{function}")

        def call(*arguments):
            self.calls.append(function)
            if function in self.failing:
                return (Status.CUDA_ERROR_OUT_OF_MEMORY, None)
            value = work(*arguments)
            return (Status.CUDA_SUCCESS,) if value is None else (Status.CUDA_SUCCESS, value)

        return call

    def memory(self, address, size, kind):
        found, buffer = self.live[address]
        assert found == kind
        assert size <= len(buffer)
        return buffer[:size]

    def enqueue(self, stream, work):
        assert getattr(self._thread, "entered", False), "no context on this thread"
        assert self.live[stream][0] == "stream"
        self.capturing.get(stream, self.live[stream][1]).append(work)

    def _new(self, kind, content):
        assert not getattr(self._thread, "capturing", False), "allocation during capture"
        handle = content.ctypes.data if isinstance(content, np.ndarray) else next(self._handles)
        self.live[handle] = kind, content
        return handle

    def _free(self, handle):
        del self.live[handle]

    left_out = slice(0)  # of the work, in the graphs that are captured from now on

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDeviceGet(self, number):
        return number

    def _cuDeviceGetName(self, length, device):
        return self.name.ljust(length, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.capability[attribute]

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        self.live[0] = "context", None
        return 0

    def _cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1
        if not self.retained:
            self._free(0)

    def _cuCtxSetCurrent(self, context):
        self._thread.entered = self.live[context][0] == "context"

    def _cuStreamCreate(self, flags):
        return self._new("stream", [])

    def _cuMemAlloc(self, size):
        return self._new("device", np.full(size, 0xFF, np.uint8))

    def _cuMemHostAlloc(self, size, flags):
        return self._new("pinned", np.full(size, 0xFF, np.uint8))

    def _cuMemcpyHtoDAsync(self, device, host, size, stream):
        self.enqueue(stream, lambda: np.copyto(self.memory(device, size, "device"), self.memory(host, size, "pinned")))

    def _cuMemcpyDtoHAsync(self, host, device, size, stream):
        self.enqueue(stream, lambda: np.copyto(self.memory(host, size, "pinned"), self.memory(device, size, "device")))

    def _cuStreamSynchronize(self, stream):
        assert stream not in self.capturing
        queue = self.live[stream][1]
        while queue:
            queue.pop(0)()

    def _cuStreamBeginCapture(self, stream, mode):
        self.capturing[stream], self._thread.capturing = [], True

    def _cuStreamEndCapture(self, stream):
        self._thread.capturing = False
        work = self.capturing.pop(stream)
        del work[self.left_out]
        return self._new("graph", work)

    def _cuGraphInstantiate(self, graph, flags):
        return self._new("launchable", self.live[graph][1])

    def _cuGraphLaunch(self, graph, stream):
        assert self.live[graph][0] == "launchable"
        for work in self.live[graph][1]:
            self.enqueue(stream, work)

    _cuStreamDestroy = _cuMemFree = _cuMemFreeHost = _cuGraphDestroy = _cuGraphExecDestroy = _free


class Context:
    def __init__(self, engine):
        self._engine, self._driver = engine, engine.driver
        self._addresses, self._batch, self._scratch, self._has_run = {}, None, None, False

    def set_device_memory(self, address, size):
        self._scratch = self._driver.memory(address, size, "device")

    def set_input_shape(self, name, shape):
        assert not self._has_run, "a captured graph would keep the old shape"
        self._batch = shape[0]
        fits = 1 <= shape[0] <= 32 and tuple(shape[1:]) == self._engine.get_tensor_shape(name)[1:]
        return fits and "set_input_shape" not in self._driver.failing

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return "set_tensor_address" not in self._driver.failing

    def execute_async_v3(self, stream_handle):
        is_captured = stream_handle in self._driver.capturing
        assert self._addresses.keys() == self._engine.shapes.keys()
        assert self._scratch is not None
        assert self._has_run or not is_captured, "captured before an ordinary run"
        if "execute_async_v3" in self._driver.failing or (is_captured and "capture" in self._driver.failing):
            return False
        self._has_run = True
        self._driver.enqueue(stream_handle, self._first_layer)
        self._driver.enqueue(stream_handle, self._other_layers)
        return True

    def _first_layer(self):
        size = self._batch * np.prod(self._engine.shapes["images"][1:])
        self._scratch[:size] = self._driver.memory(self._addresses["images"], size, "device")

    def _other_layers(self):
        shape = (self._batch, *self._engine.shapes["images"][1:])
        images = self._scratch[: np.prod(shape)].reshape(shape)
        names = list(self._engine.shapes)[1:]
        for name, values in zip(names, self._engine.session.run(names, {"images": images}), strict=True):
            target = self._driver.memory(self._addresses[name], values.nbytes, "device")
            ctypes.memmove(target.ctypes.data, values.ctypes.data, values.nbytes)


class RuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def get_execution_context_allocation_strategy(self):
        return self._strategy

    def create_runtime_cache(self):
        return object()

    def set_runtime_cache(self, cache):
        return True


class Engine:
    device_memory_size_v2 = 32 * 256 * 256

    def __init__(self, driver, onnx_data):
        self.driver, self.session = driver, onnxruntime.InferenceSession(onnx_data)
        tensors = (*self.session.get_inputs(), *self.session.get_outputs())
        self.shapes = {tensor.name: (-1, *tensor.shape[1:]) for tensor in tensors}
        self.num_io_tensors = len(self.shapes)

    def get_tensor_name(self, index):
        return list(self.shapes)[index]

    def get_tensor_shape(self, name):
        return self.shapes[name]

    def create_runtime_config(self):
        return RuntimeConfig()

    def create_execution_context(self, config):
        assert config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER", "a graph would keep slow kernels"
        assert config.get_execution_context_allocation_strategy().name == "USER_MANAGED"
        return None if "create_execution_context" in self.driver.failing else Context(self)


class Runtime:
    """Its plans are a word and the ONNX file."""

    def __init__(self, driver):
        self._driver = driver

    def deserialize_cuda_engine(self, plan):
        if plan.startswith(b"fresh") and "deserialize_cuda_engine" not in self._driver.failing:
            return Engine(self._driver, plan[5:])
        return None
