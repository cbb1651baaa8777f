"""Downloads ahead of time the packages that a task's scripts install, so that they run offline."""
