"""Measurements beside the peers. Each module runs as `python -m benchmarks.NAME`."""
