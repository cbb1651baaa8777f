"""Lets the results of a run decide which tasks it plays next, and from which turn."""
