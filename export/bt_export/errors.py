"""Errors of the training side."""

from bt_runtime.errors import BtError


class RecipeError(BtError):
    """The recipe is unknown or invalid, or names weights that can't be had."""


class DataError(BtError):
    """The data can't be trained on as it is."""


class RunError(BtError):
    """The run folder is missing, unfinished, or belongs to another run."""


class AdaptError(BtError):
    """The model can't be adapted to this data, or would gain nothing, so nothing was written."""


class ExportError(BtError):
    """The exported graph failed a check, so nothing was written."""
