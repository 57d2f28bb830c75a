"""Lower precisions, and the gate that they must pass."""
