"""Times the peer that `convserve bench --against torch` rebuilds beside torchvision's own model.

Usage: check_peer.py [MODEL [ARCHITECTURE]], by default a ResNet-50. Needs a GPU, torch and torchvision.
"""

import sys
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

import numpy as np

from gpu.bench.listing import list_model
from gpu.bench.measure import REPEATS, ROUNDS
from gpu.bench.peer import Peer, PeerCase, rebuild
from gpu.kernels.precision import Precision
from service.config.settings import Settings
from service.engine.opened import open_model
from service.models.source import resolve_models


def torchvision_model(architecture="resnet50"):
    import torchvision

    return torchvision.models.get_model(architecture)


def main():
    [source] = resolve_models(sys.argv[1:2], Settings())
    network = open_model(source).request([1, 8, 32]).network
    with ExitStack() as stack:
        pairs = {}
        for shapes in network.graphs:
            batch = shapes[0][0]
            x = np.random.default_rng(0).standard_normal(shapes[0], np.float32)
            builds = (
                partial(rebuild, list_model(network, shapes)),
                partial(torchvision_model, *sys.argv[2:]),
            )
            cases = (PeerCase(build, [x], Precision.FP16, "cuda:0") for build in builds)
            pairs[batch] = [stack.enter_context(closing(Peer(case))) for case in cases]
        for step in (Peer.wait_until_compiled, Peer.capture):
            for pair in pairs.values():
                for peer in pair:
                    step(peer)
        for batch, pair in pairs.items():
            rounds = [[peer.time(REPEATS) for peer in pair] for _ in range(ROUNDS)]
            rebuilt, own = (median(np.concatenate(times)) for times in zip(*rounds, strict=True))
            print(
                f"batch {batch}: rebuilt {rebuilt:.1f} µs, torchvision {own:.1f} µs, {rebuilt / own - 1:+.1%}"
            )


if __name__ == "__main__":
    main()
