"""`convserve bench`: a model's device time at each batch size."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table

from gpu.errors import UserError
from gpu.graph.network import buckets, build_network
from gpu.progress import Progress
from gpu.runtime.session import open_session
from service.engine.loading import model_request, require_device, session_options
from service.models.source import ModelSource
from service.settings import Settings


def run_bench(
    source: ModelSource, settings: Settings, batches: Sequence[int], against_torch: bool, progress: Progress
) -> list[dict[str, Any]]:
    with require_device(settings, "bench") as gpu:
        from gpu.bench.measure import measure, require_torch

        if against_torch:
            require_torch()
        model = source.read()
        network = build_network(model, batches or buckets(source.settings.max_batch_size))
        if batches and set(batches) != set(network.graphs):
            raise UserError(f"{source.name} has a fixed batch of {max(network.graphs)}; leave --batch out")
        request = model_request(source, model, network)
        with open_session(gpu, [request], session_options(settings), progress) as session:
            results = measure(request, session.models[source.name], against_torch, progress)
            pinned = session.plans[source.name].l2.active
    return [
        {
            "model": source.name,
            "batch": result.batch,
            "precision": request.precision.value,
            "device_us": round(result.device_us, 1),
            "peer_us": result.peer_us and round(result.peer_us, 1),
            "speedup": result.peer_us and round(result.peer_us / result.device_us, 3),
            "peer_difference": result.peer_difference,
            "rows_per_second": round(1e6 * result.batch / result.device_us),
            "floor_us": round(result.floor_us, 1),
            "steps": result.steps,
            "planner": settings.planner,
            "l2_pinned": pinned,
            "gpu": gpu.description,
        }
        for result in results
    ]


def bench_table(rows: Sequence[dict[str, Any]]) -> Table:
    headings = {
        "batch": "batch",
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
        table.add_row(*(f"{row[key]:,}" for key in headings))
    return table
