"""Measure latency, throughput and memory on this device."""
