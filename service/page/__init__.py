"""The status page: one file with no outside assets, live or as a report of a plan."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

import orjson

from gpu.errors import InputError, UserError
from gpu.plan.budget import describe_concessions
from gpu.plan.report import plan_document
from service import __version__
from service.ipc.engine_messages import ModelInfo
from service.models.description import ModelDescription
from service.models.source import ModelSource
from service.tasks.answers import task_of
from service.tasks.preprocess import takes_images

_SCRIPTS = ("dom", "device", "layers", "arena", "pinning", "terms", "traffic", "results", "photo", "main")
Models = Sequence[tuple[ModelSource, ModelInfo]]


def plans_document(models: Models, gpu: str) -> dict[str, Any]:
    """Builds the document with everything that the page shows, except the traffic."""
    return {"version": __version__, "gpu": gpu, "models": [_model(source, info) for source, info in models]}


def render(report: Mapping[str, Any] | None) -> bytes:
    """Renders the page as one HTML file. With no `report`, it polls the server that sent it. Its Content
    Security Policy lets no other code run or load."""
    style = _read("style.css")
    script = "\n".join(['"use strict";', *(_read(f"{name}.js") for name in _SCRIPTS)])
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; img-src blob: data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'"
    )
    # A name from a model's file must not be able to end the element that holds it.
    data = orjson.dumps(report).decode().replace("<", "\\u003c")
    return (
        Template(_read("page.html"))
        .substitute(policy=policy, style=style, script=script, report=data)
        .encode()
    )


def write_report(path: Path, models: Models, gpu: str) -> None:
    """Writes the page to a file, with the plans embedded."""
    try:
        path.write_bytes(render(plans_document(models, gpu)))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def _model(source: ModelSource, info: ModelInfo) -> dict[str, Any]:
    plan = plan_document(info.plan)
    for step in (step for program in plan["programs"] for step in program["steps"]):
        step["output"] = step.pop("buffers").get("y", {}).get("dims")
        del step["ranking"]
    return {
        "name": source.name,
        "version": source.version,
        "title": source.title,
        "detail": info.detail,
        **_task(info.description(source)),
        "given_up": describe_concessions(info.plan.concessions),
        "ignored_fields": source.ignored_fields,
        "plan": plan,
    }


def _task(model: ModelDescription) -> dict[str, Any]:
    """Whether the model takes images, and its task and labels, or else why it has no task."""
    found: dict[str, Any] = {"takes_images": takes_images(model.signature)}
    try:
        task = task_of(model)
    except InputError as error:
        return found | {"no_task": str(error)}
    labels = {str(index): label for index, label in task.labels.items()} if task.png_key else {}
    return found | {"task": task.name, "labels": labels}


@cache
def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
