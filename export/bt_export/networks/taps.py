"""Take the values at a named layer of a backbone, without running the layers after it."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from bt_export.errors import RecipeError


def tapped(backbone: nn.Module, tap: str, forward: Callable[[], object]) -> Tensor:
    """What the layer gives while `forward` runs, or what it takes if `tap` ends in ":input"."""

    class Reached(Exception):
        """One class for each call, because `forward` may tap the backbone too."""

    taken = []

    def stop(_layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor | None = None) -> None:
        found = inputs[0] if output is None else output
        taken.append(torch.cat(found, 1) if isinstance(found, list) else found.clone())
        if not torch.compiler.is_exporting():  # the exporter can't be interrupted, and drops the rest itself
            raise Reached

    name = tap.removesuffix(":input")
    layer = dict(backbone.named_modules()).get(name, nn.Identity())
    register = layer.register_forward_hook if name == tap else layer.register_forward_pre_hook
    with register(stop), suppress(Reached):
        forward()
    if not taken:
        raise RecipeError(f"the backbone runs no layer {name!r}; expected a name from its named_modules()")
    return taken[0]
