"""Agent environments as RL training data."""
