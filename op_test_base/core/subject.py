"""What a test judges."""

from __future__ import annotations

from dataclasses import dataclass, field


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
    cards: int | None = 1  # that its one process uses; None is all that Paddle sees
    forward: tuple[str, ...] = ()  # the kernels that a test of gradients runs first
    is_guess: bool = False  # only the dispatch trace can say which kernel a legacy operator chooses
    has_space: bool = field(default=False, compare=False)  # fresh calls can be drawn for it
    ends_worker: bool = False  # the test may leave the process in any state

    @property
    def all_kernels(self) -> list[str]:
        return list(dict.fromkeys([*self.kernels, *self.forward, *self.needs]))

    @property
    def kernels_to_see(self) -> list[str]:
        """A pass needs each of these in the dispatch trace."""
        return [*self.kernels, *self.needs]
