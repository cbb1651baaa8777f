"""A running NeMo Gym resources server as an environment."""
