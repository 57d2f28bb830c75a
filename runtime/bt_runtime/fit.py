"""`fit`, which gives one upright slice its own window and crop, as a lone picture gets them."""

from bt_runtime.preprocess.window import fit_slice as fit

__all__ = ["fit"]
