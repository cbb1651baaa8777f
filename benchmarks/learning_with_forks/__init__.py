"""Trains a real model with plain groups, with trees, and from the middle of episodes."""
