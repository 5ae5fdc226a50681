"""`convserve bench`: a model's device time at each batch size."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rich import box
from rich.table import Table

from gpu.errors import UserError
from gpu.graph.network import buckets
from gpu.load.session import open_session
from gpu.progress import Progress
from service.config.settings import Settings
from service.engine.devices import require_device, session_options
from service.engine.opened import open_model
from service.models.source import ModelSource


def run_bench(
    source: ModelSource, settings: Settings, batches: Sequence[int], against_torch: bool, progress: Progress
) -> list[dict[str, Any]]:
    """Times the model at each batch size, and returns a row of results for each."""
    with require_device(settings, "bench") as gpu:
        from gpu.bench.measure import measure, require_torch

        if against_torch:
            require_torch()
        request = open_model(source, may_rewrite=bool(batches)).request(
            batches or buckets(source.settings.max_batch_size), settings, progress
        )
        planned = {dims[0] for shapes in request.network.graphs for dims in shapes[:1] if dims}
        if batches and not request.network.buckets and set(batches) != planned:
            raise UserError(f"{source.name} does not run in buckets; leave --batch out, or name a --shape")
        options = replace(session_options(settings), profile=False, keep_inputs=True)
        with open_session(gpu, [request], options, progress) as session:
            results = measure(session, source.title, against_torch, progress)
            plan = session.plan(source.title)
    return [
        {
            "model": source.name,
            "batch": result.batch,
            "shape": result.shape,
            "precision": plan.precision,
            "device_us": round(result.device_us, 1),
            "peer_us": result.peer_us and round(result.peer_us, 1),
            "speedup": result.peer_us and round(result.peer_us / result.device_us, 3),
            "peer_difference": result.peer_difference,
            "rows_per_second": round(1e6 * result.batch / result.device_us),
            "floor_us": round(result.floor_us, 1),
            "steps": result.steps,
            "planner": settings.planner,
            "l2_pinned": result.batch <= plan.l2.largest_batches.get(source.title, 0),
            "gpu": gpu.description,
        }
        for result in results
    ]


def bench_table(rows: Sequence[dict[str, Any]]) -> Table:
    headings = {
        "shape": "input",
        "device_us": "device µs",
        "rows_per_second": "rows/s",
        "floor_us": "floor µs",
        "steps": "steps",
    }
    if rows[0]["peer_us"]:
        headings |= {"peer_us": "PyTorch µs", "speedup": "speed-up"}
    table = Table(title="{model} in {precision} on {gpu}".format(**rows[0]), box=box.SIMPLE_HEAD)
    for heading in headings.values():
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*(row[key] if key == "shape" else f"{row[key]:,}" for key in headings))
    return table
