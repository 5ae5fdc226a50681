"""The calls between the supervisor and a worker. A ServerView and Credentials are calls too, answered once
they are in use."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from service.config.credentials import Credentials
from service.config.settings import Settings
from service.ipc.layout import ServerLayout
from service.ipc.view import ModelKey, ServerView


@dataclass(frozen=True)
class StartWorker:
    """The supervisor's first call to a worker, which starts its servers."""

    index: int
    settings: Settings
    layout: ServerLayout
    credentials: Credentials
    grpc_address: str | None
    view: ServerView


@dataclass(frozen=True)
class WaitUntilUnused:
    """Asks a worker to answer once no request uses the models or regions with these serials."""

    serials: Collection[int]


@dataclass(frozen=True)
class Drain:
    """Asks a worker to answer once it has no request left."""


@dataclass(frozen=True)
class Scrape:
    """Asks the supervisor for the metrics, in the format that an Accept header chooses."""

    accept: str


@dataclass(frozen=True)
class GetPlan:
    """Asks the supervisor for a model's plan, by default on the first device that has it."""

    model: ModelKey
    device: str | None


@dataclass(frozen=True)
class GetStatus:
    """Asks the supervisor for one of the status page's documents."""

    part: Literal["plans", "traffic"]


@dataclass(frozen=True)
class ListRepositories:
    """Asks the supervisor for the repositories' index."""

    only_ready: bool


@dataclass(frozen=True)
class ChangeModel:
    """Asks the supervisor to load or unload a repository's model."""

    action: Literal["load", "unload"]
    name: str


@dataclass(frozen=True)
class DemandModel:
    """Asks the supervisor to load a repository's model for a request, unless it is served already."""

    name: str


@dataclass(frozen=True)
class RegisterRegion:
    """Asks the supervisor to register a client's shared memory."""

    name: str
    key: str
    offset: int
    nbytes: int


@dataclass(frozen=True)
class UnregisterRegion:
    """Asks the supervisor to unregister a region, or all of them if `name` is None."""

    name: str | None


SupervisorCall = (
    Scrape
    | GetPlan
    | GetStatus
    | ListRepositories
    | ChangeModel
    | DemandModel
    | RegisterRegion
    | UnregisterRegion
)
