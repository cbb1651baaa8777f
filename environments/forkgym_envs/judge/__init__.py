"""Any dataset, scored against a rubric by a second model."""
