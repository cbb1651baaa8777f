"""Runs the outside agents that play a run's episodes: users' functions, and commands."""
