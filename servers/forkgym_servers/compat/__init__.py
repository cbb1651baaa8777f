"""The protocols of other tools, over the same episodes."""
