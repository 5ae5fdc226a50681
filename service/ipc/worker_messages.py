"""What the supervisor and a worker ask of each other. A View is a question too, answered once it holds."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from service.config.credentials import Credentials
from service.config.settings import Settings
from service.ipc.layout import ServerLayout
from service.ipc.view import ModelKey, ServerView


@dataclass(frozen=True)
class StartWorker:
    """To a worker, before all else."""

    index: int
    settings: Settings
    layout: ServerLayout
    credentials: Credentials
    grpc_address: str | None
    view: ServerView


@dataclass(frozen=True)
class WaitUntilUnused:
    """To a worker. It answers once no request uses the models or regions with these serials."""

    serials: Collection[int]


@dataclass(frozen=True)
class Drain:
    """To a worker. It answers once it has no request left."""


@dataclass(frozen=True)
class Scrape:
    accept: str


@dataclass(frozen=True)
class GetPlan:
    model: ModelKey
    device: str | None


@dataclass(frozen=True)
class GetStatus:
    part: Literal["plans", "traffic"]


@dataclass(frozen=True)
class ListRepositories:
    only_ready: bool


@dataclass(frozen=True)
class ChangeModel:
    action: Literal["load", "unload"]
    name: str


@dataclass(frozen=True)
class RegisterRegion:
    name: str
    key: str
    offset: int
    nbytes: int


@dataclass(frozen=True)
class UnregisterRegion:
    """With no name, all of them."""

    name: str | None


SupervisorCall = (
    Scrape | GetPlan | GetStatus | ListRepositories | ChangeModel | RegisterRegion | UnregisterRegion
)
