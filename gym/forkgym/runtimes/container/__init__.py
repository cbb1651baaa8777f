"""Implements the runtime whose episodes run programs in containers, with no daemon and no root.

This package runs in the service. `launcher/` runs in processes of its own, and makes the
namespaces.
"""
