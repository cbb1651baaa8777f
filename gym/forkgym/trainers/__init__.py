"""Adapters that run the episode loop inside a trainer. Each imports its trainer lazily."""
