"""The rules that `decide` applies, one kind to a file."""
