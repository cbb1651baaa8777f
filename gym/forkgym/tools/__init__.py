"""Typed functions as tools. Standard library only: side environments import it."""
