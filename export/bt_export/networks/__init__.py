"""The two kinds of network, and the backbones and layers that they are made of."""

from bt_export.networks.base import Net
from bt_export.networks.lesion import LesionNet
from bt_export.networks.plain import PlainNet
from bt_export.recipes.tables import Recipe


def new_network(recipe: Recipe, classes: int, background: int | None, load_weights: bool) -> Net:
    kind = LesionNet if recipe.network.kind == "lesion" else PlainNet
    return kind(recipe.network, classes, background, load_weights, recipe.enhancement)
