"""The command line. Each command imports what it needs, so that `--help` is quick."""

import sys
from enum import StrEnum
from typing import Annotated

import orjson
import typer
from rich.console import Console

from gpu.errors import UserError
from service.console import configure_logging, console, progress_bars
from service.flags import with_settings
from service.settings import FLAGS, Settings

app = typer.Typer(
    help="An inference server for convolutional ONNX models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_MODEL_HELP = "FILE.onnx, NAME=FILE.onnx, a folder, or hf:OWNER/REPO[/FILE.onnx][@REVISION]."
_SERVING_FLAGS = ("host", "port", "max_batch_delay", "max_queue", "max_body_size")
_PLANNING_FLAGS = [name for name in FLAGS if name not in _SERVING_FLAGS]
Model = Annotated[str, typer.Argument(help=_MODEL_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


class Peer(StrEnum):
    TORCH = "torch"


@app.command()
@with_settings(FLAGS)
def serve(
    settings: Settings, models: Annotated[list[str] | None, typer.Argument(help=_MODEL_HELP)] = None
) -> None:
    """Serve models over HTTP. With none named: those of the config file, or else microsoft/resnet-50."""
    from service import server

    server.serve(models or [], settings)


@app.command()
@with_settings(_PLANNING_FLAGS)
def plan(settings: Settings, model: Model, as_json: AsJson = False) -> None:
    """Show the kernels, the memory and the L2 decision that serving a model would use."""
    from gpu.plan.report import plan_document
    from service.engine.loading import load_models
    from service.models.source import resolve_models
    from service.summary import describe, steps_table

    [source] = resolve_models([model], settings)
    with progress_bars() as progress, load_models([source], settings, progress) as loaded:
        info, gpu = loaded.models[source.name], loaded.gpu.description if loaded.gpu else ""
    if as_json:
        _print_json(plan_document(info.plan))
    else:
        _print(*map(steps_table, info.plan.programs), *describe(source.name, info, gpu))


@app.command()
@with_settings(_PLANNING_FLAGS)
def bench(
    settings: Settings,
    model: Model,
    batch: Annotated[str, typer.Option(metavar="1,8,32", help="Batch sizes, in place of the buckets.")] = "",
    against: Annotated[
        Peer | None, typer.Option(help="Also time the same graph in compiled PyTorch.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's time on the GPU at each batch size."""
    from service.bench import bench_table, run_bench
    from service.models.source import resolve_models

    sizes = [size.strip() for size in batch.split(",")] if batch else []
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise UserError(f"--batch cannot be {batch!r}: give batch sizes such as 1,8,32")
    [source] = resolve_models([model], settings)
    with progress_bars() as progress:
        rows = run_bench(source, settings, list(map(int, sizes)), against is Peer.TORCH, progress)
    if as_json:
        _print_json(rows)
    else:
        _print(bench_table(rows))


@app.command()
@with_settings(["device", "cache_dir"])
def doctor(settings: Settings) -> None:
    """Check the GPU, the driver, the libraries and the L2 limits. Exits with 1 if something needs fixing."""
    from service.doctor import examine

    findings = list(examine(settings))
    print("\n".join(f"{finding.status:<5}{finding.subject:<23}{finding.text}" for finding in findings))
    if any(finding.status == "fix" for finding in findings):
        raise typer.Exit(1)


def main() -> None:
    configure_logging()
    try:
        app(prog_name="convserve")
    except UserError as error:
        console.print(f"error: {error}")
        sys.exit(1)


def _print_json(document: object) -> None:
    print(orjson.dumps(document, option=orjson.OPT_INDENT_2).decode())


def _print(*parts: object) -> None:
    # Into a pipe, lines keep their length.
    stdout = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 250)
    for part in parts:
        stdout.print(part)
