"""Serves an environment that is written for the library verifiers."""
