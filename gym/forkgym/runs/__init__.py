"""Runs: schedule groups of rollouts, store them, stream them and report on them."""
