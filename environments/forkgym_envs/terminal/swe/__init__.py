"""Reads and grades rows in SWE-bench's format."""
