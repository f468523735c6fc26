"""The command line. Only worker processes import Paddle."""
