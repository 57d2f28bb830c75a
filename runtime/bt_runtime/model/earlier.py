"""Keep an adapted model from losing the outline of a kind of tumour that its site lacked."""

import numpy as np
from numpy.typing import NDArray

from bt_runtime.model.info import CORE_MAP, EARLIER, TUMOUR_MAP

LEAST_KEPT_SHARE = 0.1  # of the earlier outline. A core in wide swelling mostly keeps more


def unforgotten(outputs: dict[str, NDArray[np.float32]], level: float) -> dict[str, NDArray[np.float32]]:
    """For a scan with a tumour: where a tuned map keeps next to nothing of it, the map before that stands in."""
    chosen = dict(outputs)
    for name in (TUMOUR_MAP, CORE_MAP):
        if EARLIER[name] in outputs:
            chosen[name], *later = (*outputs[EARLIER[name]].swapaxes(0, 1), outputs[name])
            for maps in later:
                within = maps[chosen[name] >= level]
                if np.count_nonzero(within >= level) >= LEAST_KEPT_SHARE * within.size:
                    chosen[name] = maps
    return chosen
