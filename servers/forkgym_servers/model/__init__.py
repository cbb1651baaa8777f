"""The model that a service drives: embedded in a process of its own, or remote."""
