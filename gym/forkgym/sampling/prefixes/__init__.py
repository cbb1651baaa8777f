"""Starts a group in the middle of a known good trajectory."""
