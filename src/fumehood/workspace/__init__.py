"""The private copy of a project, and the changes that come back from it."""
