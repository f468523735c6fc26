"""The ways a test or a command ends other than by passing."""

import unittest


class SetupError(Exception):
    """A wrong call, a bad file or a broken environment: nothing can be said about the kernels."""


class Unsupported(unittest.SkipTest):
    """The device has no such kernel, so Paddle would use the CPU. A skip to unittest and pytest."""

    PREFIX = "unsupported: "

    def __init__(self, reason: str) -> None:
        super().__init__(self.PREFIX + reason.removeprefix(self.PREFIX))
