"""Builds container images into cached layers, without root or a daemon."""
