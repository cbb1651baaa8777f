"""Runs the customer service tasks of tau2-bench, with a simulated user."""
