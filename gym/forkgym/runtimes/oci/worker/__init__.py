"""Reads and writes layers as the containers' root user. It uses only the standard library."""
