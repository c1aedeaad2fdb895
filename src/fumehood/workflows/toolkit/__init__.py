"""The parts of `workflows.tools`, which is their one front door."""
