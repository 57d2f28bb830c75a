"""The models that ship with bt-edge, each one `.onnx` file."""

from pathlib import Path


def default(backend: str = "auto") -> str:
    """`edge` is INT8 in a form for CPUs, which TensorRT doesn't take."""
    return "edge-fp16" if backend == "tensorrt" else "edge"


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.onnx"))}
