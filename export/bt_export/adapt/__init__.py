"""Adapt a model file to a site's scans, without the data or the run that made it."""
