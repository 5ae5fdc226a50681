"""`convserve bench`: a model's device time at each batch size."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table

from gpu.errors import NoDeviceError, UserError
from gpu.graph.network import buckets, build_network
from gpu.progress import Progress
from service.engine.loading import model_request, open_device, open_models
from service.models.source import ModelSource
from service.settings import Settings


def run_bench(
    source: ModelSource, settings: Settings, batches: Sequence[int], against_torch: bool, progress: Progress
) -> list[dict[str, Any]]:
    if settings.device == "cpu":
        raise UserError("bench measures time on a GPU, so it cannot run with --device cpu")
    try:
        device = open_device(settings)
    except NoDeviceError as error:
        raise UserError(f"bench measures time on a GPU, but {error}") from error
    from gpu.bench.measure import measure, require_torch

    with device as gpu:
        if against_torch:
            require_torch()
        model = source.read()
        network = build_network(model, batches or buckets(source.settings.max_batch_size))
        if batches and set(batches) != set(network.graphs):
            raise UserError(f"{source.name} has a fixed batch of {max(network.graphs)}; leave --batch out")
        request = model_request(source, model, network)
        with open_models(gpu, [request], settings, progress) as session:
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
            "steps": result.steps,
            "planner": settings.planner,
            "l2_pinned": pinned,
            "gpu": gpu.description,
        }
        for result in results
    ]


def bench_table(rows: Sequence[dict[str, Any]]) -> Table:
    headings = {"batch": "batch", "device_us": "device µs", "rows_per_second": "rows/s", "steps": "steps"}
    if rows[0]["peer_us"]:
        headings |= {"peer_us": "PyTorch µs", "speedup": "speed-up"}
    table = Table(title="{model} in {precision} on {gpu}".format(**rows[0]), box=box.SIMPLE_HEAD)
    for heading in headings.values():
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*(f"{row[key]:,}" for key in headings))
    return table
