"""Turns a run's groups into the figures that trackers and Prometheus show."""
