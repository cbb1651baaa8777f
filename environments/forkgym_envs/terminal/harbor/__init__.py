"""Reads and grades tasks in Harbor's format, which Terminal-Bench uses."""
