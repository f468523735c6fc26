"""What a test judges."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Subject:
    """What a test method judges, known before it runs. Found as `method.subject`."""

    kernels: tuple[str, ...] = ()
    dtype: str | None = None
    large: bool = False  # runs only at level `large`: one at a time, each in a fresh process
    seconds: float | None = None  # the least timeout that the test needs
    callbacks: tuple[str, ...] = ()  # of the plugin's runtime
    needs: tuple[str, ...] = ()  # kernels that it uses and does not judge
    ranks: int = 0
