"""Take series through the model: in batches, on threads, and to their results."""
