"""Declares the commands and their flags. Each imports its own module when it runs, so `--help` is quick."""

import io
import logging
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from gpu.errors import UserError
from service import __version__
from service.cli.flags import with_settings
from service.cli.output import print_parts, report
from service.cli.serve import run_server
from service.config.logs import configure_logging, progress_bars, say
from service.config.settings import FLAGS, Settings
from service.supervisor.notify import notify

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the help has square brackets of its own
)

_MODEL_HELP = "FILE.onnx, NAME=FILE.onnx, a folder, a repository, or hf:OWNER/REPO[/FILE.onnx][@REVISION]."
_DIFF_HELP = "Show only what changed: through --deny, or else through tuning, or since the plan in --against."
_SERVING_FLAGS = (
    "host", "port", "grpc_port", "workers", "jpeg_decoder", "max_batch_delay", "max_queue", "max_body_size",
    "max_shapes", "model_control", "client_timeout", "stall_timeout", "max_restarts", "drain_timeout",
    "api_key_file", "tls_cert", "tls_key", "client_shared_memory", "triton_metrics", "log_format",
    "access_log", "max_request_images", "load_on_demand", "idle_unload", "idle_shape_timeout",
)  # fmt: skip
_PREDICTING_FLAGS = (
    "workers",
    "jpeg_decoder",
    "max_batch_delay",
    "max_shapes",
    "max_body_size",
    "stall_timeout",
)
_PLANNING_FLAGS = [name for name in FLAGS if name not in _SERVING_FLAGS]
_BENCH_FLAGS = [
    name for name in _PLANNING_FLAGS if name not in ("streams", "page_weights", "host_weight_limit")
]
_CHECKING_FLAGS = (
    "precision", "calibration", "calibration_method", "tolerance", "shape", "device", "deny", "plan_store",
    "cache_dir",
)  # fmt: skip
Model = Annotated[str, typer.Argument(help=_MODEL_HELP)]
Models = Annotated[list[str] | None, typer.Argument(help=_MODEL_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


class BenchPeer(StrEnum):
    """What `bench --against` can compare with."""

    TORCH = "torch"


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"convserve {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """An inference server for convolutional ONNX models."""


@app.command()
@with_settings(FLAGS)
def serve(settings: Settings, models: Models = None) -> None:
    """Serve models. With none named: those of the config file, or else microsoft/resnet-50."""
    run_server(settings, models)


@app.command()
@with_settings([name for name in FLAGS if name not in _SERVING_FLAGS or name in _PREDICTING_FLAGS])
def predict(
    settings: Settings,
    model: Model,
    files: Annotated[list[Path], typer.Argument(help="Image files, and folders of them.", readable=False)],
    draw: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write each image there, with its result drawn on it."),
    ] = None,
    top: Annotated[int | None, typer.Option(min=1, help="How many classes or detections to list.")] = None,
    confidence: Annotated[
        float | None, typer.Option(min=0, max=1, help="The score that a detection must pass.")
    ] = None,
    iou: Annotated[
        float | None, typer.Option(min=0, max=1, help="The overlap above which NMS drops a box.")
    ] = None,
) -> None:
    """Print a JSON line for each image, as the predict route answers. Exits with 1 if any has no result."""
    from service.cli.predict import run_predict

    given = {"top": top, "confidence": confidence, "iou": iou}
    if run_predict(settings, model, files, {name: x for name, x in given.items() if x is not None}, draw):
        raise typer.Exit(1)


@app.command()
@with_settings(_PLANNING_FLAGS)
def plan(
    settings: Settings,
    models: Annotated[list[str], typer.Argument(help=_MODEL_HELP)],
    diff: Annotated[bool, typer.Option("--diff", help=_DIFF_HELP)] = False,
    against: Annotated[
        Path | None, typer.Option(metavar="PLAN.json", help="A saved plan for --diff.")
    ] = None,
    for_h100: Annotated[
        bool, typer.Option("--for-h100", help="Plan for an H100, without using a GPU.")
    ] = False,
    compiles: Annotated[
        bool, typer.Option("--compile", help="With --for-h100, also compile every kernel for it.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the status page there.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the kernels, the memory and the L2 decision that serving these models together would use."""
    from service.cli.plan import run_plan

    run_plan(settings, models, diff, against, for_h100, compiles, html, as_json)


@app.command()
@with_settings([name for name in _PLANNING_FLAGS if name not in ("planner", "frozen_plans")])
def tune(settings: Settings, models: Models = None) -> None:
    """Check and time every candidate kernel, and store the winners for --planner tuned."""
    from service.cli.tune import tune_models
    from service.models.source import resolve_models

    print_parts(*tune_models(resolve_models(models or [], settings), settings))


@app.command()
@with_settings(["device", "precision", "workspace_limit", "deny", "cache_dir"])
def conv(
    settings: Settings,
    channels: Annotated[int, typer.Option("--channels", "-c", min=1, help="Input channels.")],
    out_channels: Annotated[int, typer.Option("--out-channels", "-k", min=1, help="Output channels.")],
    size: Annotated[str, typer.Option(metavar="HxW", help="The input's height and width.")],
    batch: Annotated[int, typer.Option("--batch", "-n", min=1, max=65535)] = 1,
    kernel: Annotated[str, typer.Option(metavar="HxW")] = "1",
    stride: Annotated[str, typer.Option(metavar="HxW")] = "1",
    dilation: Annotated[str, typer.Option(metavar="HxW")] = "1",
    pad: Annotated[str, typer.Option(metavar="HxW", help="By default, what keeps the size.")] = "",
    groups: Annotated[int, typer.Option(min=1, help="As many as the channels is depthwise.")] = 1,
    residual: Annotated[bool, typer.Option("--residual", help="Add a second input.")] = False,
    activation: Literal["none", "relu", "silu"] = "relu",
    as_json: AsJson = False,
) -> None:
    """Check and time every candidate kernel for one convolution."""
    from service.cli.conv import candidates_table, describe_problem, try_candidates

    pairs = {"size": size, "kernel": kernel, "stride": stride, "dilation": dilation, "pad": pad}
    problem = describe_problem(settings, batch, (channels, out_channels), pairs, residual, activation, groups)
    with progress_bars() as progress:
        rows = try_candidates(problem, settings, progress)
    report(as_json, rows, candidates_table(rows))


@app.command()
@with_settings(_BENCH_FLAGS)
def bench(
    settings: Settings,
    model: Model,
    batch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="1,8,32", help="Batch sizes, in place of the buckets. Repeat it, or use commas."
        ),
    ] = None,
    against: Annotated[
        BenchPeer | None, typer.Option(help="Also time the same graph in compiled PyTorch.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's time on the GPU at each batch size."""
    from service.cli.bench import bench_table, run_bench
    from service.models.source import resolve_one

    listed = ",".join(filter(None, batch or ()))
    sizes = [size.strip() for size in listed.split(",")] if listed else []
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise UserError(f"--batch cannot be {listed!r}: give batch sizes such as 1,8,32")
    source = resolve_one(model, settings, "bench")
    with progress_bars() as progress:
        rows = run_bench(source, settings, list(map(int, sizes)), against is BenchPeer.TORCH, progress)
    report(as_json, rows, bench_table(rows))


@app.command()
@with_settings(_CHECKING_FLAGS)
def check(
    settings: Settings,
    model: Model,
    data: Annotated[Path, typer.Option(metavar="FOLDER", help="Real images, .npy or .npz files.")],
    as_json: AsJson = False,
) -> None:
    """Show a precision's error on real inputs, and the layers that cause it. With no GPU, it is emulated."""
    from service.cli.check import check_report, run_check
    from service.models.source import resolve_one

    with progress_bars() as progress:
        found = run_check(resolve_one(model, settings, "check"), settings, data, progress)
    report(as_json, found, *check_report(found))


@app.command()
@with_settings(["device", "cache_dir"])
def doctor(settings: Settings) -> None:
    """Check the GPU, the driver, the libraries and the L2 limits. Exits with 1 if something needs fixing."""
    from service.cli.doctor import diagnose

    diagnostics = list(diagnose(settings))
    print("\n".join(f"{each.status:<5}{each.subject:<23}{each.text}" for each in diagnostics))
    if any(each.status == "fix" for each in diagnostics):
        raise typer.Exit(1)


def main(commands: typer.Typer = app) -> None:
    """Runs the command line. A UserError becomes one line on stderr and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    configure_logging()
    try:
        commands(prog_name="convserve")
    except UserError as error:
        say(f"error: {error}", logging.ERROR)
        notify(STATUS=error)
        sys.exit(1)
