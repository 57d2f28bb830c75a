"""Small parts that the networks share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional


def in_float(values: Tensor) -> AbstractContextManager[object]:
    """Suspends mixed precision. Only if it is on: in such a block, the exporter forgets which module made a node."""
    kind = values.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def convolution(inputs: int, outputs: int, kernel: int = 1, groups: int = 1) -> nn.Module:
    """With a batch norm and a ReLU."""
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def log_sum_exp(values: Tensor) -> Tensor:
    """Of each row. Spelled out, because engines differ in whether their ReduceLogSumExp overflows."""
    top = values.detach().amax(1, keepdim=True)
    return top + (values - top).exp().sum(1, keepdim=True).log()


class SprElu(nn.Module):
    """`max(0, u) + min(0, a u / (1 + |u|))`, with one learned `a` for each channel, held within -1 to 1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.full((channels,), 0.25))

    def forward(self, u: Tensor) -> Tensor:
        a = self.a.clamp(-1.0, 1.0).reshape(-1, *[1] * (u.ndim - 2))
        return functional.relu(u) - functional.relu(-a * u / (1 + u.abs()))


ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {
    "relu": lambda _: nn.ReLU(),
    "gelu": lambda _: nn.GELU(),
    "elu": lambda _: nn.ELU(),
    "leaky-relu": lambda _: nn.LeakyReLU(),
    "softsign": lambda _: nn.Softsign(),
    "prelu": nn.PReLU,
    "spr-elu": SprElu,
}

POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda values: values.mean((2, 3)),
    "max": lambda values: functional.max_pool2d(values, tuple(values.shape[2:])).flatten(1),
    "flatten": lambda values: values.flatten(1),
}
