"""How slow work tells its caller how far it is."""

from collections.abc import Callable

# Called with what is being done, how many parts are finished, and how many there are.
Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """A progress callback that does nothing."""
