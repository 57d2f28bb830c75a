"""OpenVINO on a CPU, an Intel GPU or an NPU."""

from queue import SimpleQueue
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray

from bt_runtime.engines.base import Outputs, Settings
from bt_runtime.errors import EngineError, UnavailableError
from bt_runtime.model import OUTPUTS, Model

_PRECISION = "INFERENCE_PRECISION_HINT"


class OpenVino:
    """Compiled for one batch size, by default 1: static shapes are faster on a CPU, and an NPU takes no others."""

    def __init__(self, model: Model, settings: Settings) -> None:
        core, device = openvino.Core(), (settings.device or "CPU").upper()
        if device != "CPU" and not any(device in (name, name.partition(".")[0]) for name in core.available_devices):
            raise UnavailableError(f"OpenVINO has no device {device}; it finds: {', '.join(core.available_devices)}")
        config: dict[str, Any] = {"PERFORMANCE_HINT": settings.mode.upper()}
        # Left alone, it picks bf16 or f16 where the hardware has them. An NPU has nothing but f16.
        wanted = config[_PRECISION] = "f16" if device.startswith("NPU") else "f32"
        if device == "CPU":
            streams = settings.threads if settings.mode == "throughput" else 1
            config |= {"INFERENCE_NUM_THREADS": settings.threads, "NUM_STREAMS": streams, "ENABLE_CPU_PINNING": False}
            config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
        else:
            config["PERFORMANCE_HINT_NUM_REQUESTS"] = settings.threads
        if device.startswith("GPU"):  # or each call would wait up to a second for a batch that our threads can't fill
            config["ALLOW_AUTO_BATCHING"] = False
        if settings.cache_dir:
            config["CACHE_DIR"] = str(settings.cache_dir)
        graph = core.read_model(model.data)
        self.batch_size = settings.batch_size or 8
        self.fixed_batch: int | None = settings.batch_size or 1
        graph.reshape([self.fixed_batch, *model.info.input_shape])
        compiled = core.compile_model(graph, device, config)
        if (precision := compiled.get_property(_PRECISION).get_type_name()) != wanted:
            raise EngineError(f"OpenVINO would compute in {precision} on {device}, where {wanted} was asked for")

        self.streams = int(compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
        self._shapes = {n: tuple(out.shape)[1:] for out in compiled.outputs for n in OUTPUTS if n in out.get_names()}
        self._idle: SimpleQueue[tuple[Any, Any, list[Any]]] = SimpleQueue()
        for _ in range(self.streams):
            request = compiled.create_infer_request()
            self._idle.put(
                (request, request.get_input_tensor().data, [request.get_tensor(n).data for n in self._shapes])
            )
        self.description = f"openvino {openvino.__version__.partition('-')[0]} on {device}, floats in {precision}"

    def run(self, images: NDArray[np.uint8]) -> Outputs:
        outputs = {name: np.empty((len(images), *shape), np.float32) for name, shape in self._shapes.items()}
        request, given, answers = stream = self._idle.get()
        try:
            for start in range(0, len(images), len(given)):
                batch = images[start : start + len(given)]
                given[: len(batch)] = batch
                request.infer(share_outputs=True)
                for output, answer in zip(outputs.values(), answers, strict=True):
                    output[start : start + len(batch)] = answer[: len(batch)]
        finally:
            self._idle.put(stream)
        return outputs


load = OpenVino
