"""What is built from whole sandboxes, for any front to offer."""
