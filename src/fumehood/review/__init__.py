"""The gate for generated code: the checks that only read a run's changes, and the owner's decision."""
