"""Compose, check and write a model file."""
