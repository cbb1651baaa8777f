"""Shell and repository tasks, played in a container and graded by hidden tests."""
