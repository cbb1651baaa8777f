"""Tasks from a user's dataset: sources -> files -> rows -> columns -> tasks."""
