"""The application that `serve run` and `serve deploy` build, as service.ray_serve.app:build."""

import shlex
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from service.config.settings import Settings
from service.ray_serve.replica import Replica


def build(args: Mapping[str, Any]) -> Any:
    """Builds the application, with a replica for each GPU that the cluster has now. `args["arguments"]` is
    the command line of `convserve serve`."""
    arguments = args.get("arguments", "")
    if args.keys() - {"arguments"} or not isinstance(arguments, str):
        raise ValueError(f'give one text, such as arguments="model.onnx --precision fp16", not {dict(args)}')
    gpus, max_queue = int(ray.cluster_resources().get("GPU", 0)), Settings().max_queue
    deployment = serve.deployment(
        name="convserve",
        num_replicas=gpus or 1,
        ray_actor_options={"num_gpus": 1} if gpus else {},
        # Ray's default of 5 would leave the engine nothing to batch.
        max_ongoing_requests=max_queue,
        max_queued_requests=max_queue,
        health_check_period_s=2,
    )
    return deployment(Replica).bind(shlex.split(arguments))
