"""The three kinds of network, and the backbones and layers that they are made of."""

from bt_export.networks.base import Net
from bt_export.networks.lesion import LesionNet
from bt_export.networks.mask import MaskNet
from bt_export.networks.plain import PlainNet
from bt_export.recipes.tables import Recipe

_KINDS = {"mask": MaskNet, "lesion": LesionNet, "plain": PlainNet}


def new_network(recipe: Recipe, classes: int, background: int | None, load_weights: bool) -> Net:
    """The recipe's network, with its backbone's first weights if `load_weights`."""
    return _KINDS[recipe.network.kind](recipe.network, classes, background, load_weights, recipe.enhancement)
