"""The errors that a request can end in, each with its HTTP status."""

from typing import Literal

Outcome = Literal["ok", "invalid", "rejected", "cancelled", "failed"]
# The status that proxies log for a client that has disconnected. It is never sent.
CLIENT_GONE = 499


class RequestError(Exception):
    """An error to send to the client. The message says what was wrong and what to send, and `outcome` is how
    the metrics count it."""

    def __init__(self, status: int, message: str, outcome: Outcome = "invalid") -> None:
        super().__init__(message)
        self.status, self.outcome = status, outcome

    def __reduce__(self) -> tuple[type["RequestError"], tuple[int, str, Outcome]]:
        return RequestError, (self.status, str(self), self.outcome)


class UndecodableError(Exception):
    """The GPU could not decode an image, so the worker should decode it instead."""


def client_too_slow(seconds: float) -> RequestError:
    return RequestError(
        408, f"the request did not arrive within {seconds:g} s (--client-timeout)", "cancelled"
    )


def server_failed() -> RequestError:
    return RequestError(500, "the server failed; its log has the details", "failed")


def unavailable(cause: str, outcome: Outcome = "rejected") -> RequestError:
    """Makes a 503 that tells the client to retry."""
    return RequestError(503, f"{cause}; try again shortly", outcome)


def over_limit(what: str, limit: str, flag: str, advice: str) -> RequestError:
    """Makes a 413 that names a limit and its flag."""
    return RequestError(413, f"{what}, over the limit of {limit} ({flag}); {advice}")


def check_classes(count: int, limit: int) -> None:
    """Raises a 413 if a response would list more classes than the limit."""
    if count > limit:
        what = f"the response would list {count:,} classes"
        raise over_limit(what, f"{limit:,}", "--max-classes", "ask for fewer, or for the tensor")
