"""Why a request got no answer."""

from typing import Literal

Outcome = Literal["ok", "invalid", "rejected", "cancelled", "failed"]


class RequestError(Exception):
    """The message says what was wrong and what to send. `outcome` is how the metrics count it."""

    def __init__(self, status: int, message: str, outcome: Outcome = "invalid") -> None:
        super().__init__(message)
        self.status, self.outcome = status, outcome


def unavailable(cause: str, outcome: Outcome = "rejected") -> RequestError:
    return RequestError(503, f"{cause}; try again shortly", outcome)
