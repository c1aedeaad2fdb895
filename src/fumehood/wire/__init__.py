"""The frames between host and guest. Standard library only, and quick to import."""
