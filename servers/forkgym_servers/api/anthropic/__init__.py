"""This package serves the model through Anthropic's Messages API."""
