"""The shipped qualification suite: a file per operator family."""
