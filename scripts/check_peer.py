"""Times the peer that `convserve bench --against torch` rebuilds beside torchvision's own ResNet-50.

Usage: check_peer.py [MODEL], a ResNet-50. Needs a GPU, torch and torchvision.
"""

import sys
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

import numpy as np

from gpu.bench.measure import REPEATS, ROUNDS
from gpu.bench.peer import Case, Peer, rebuild
from gpu.graph.network import build_network
from gpu.kernels.precision import Precision
from service.models.source import resolve_models
from service.settings import Settings


def torchvision_resnet50():
    import torchvision

    return torchvision.models.resnet50()


def main():
    [source] = resolve_models(sys.argv[1:], Settings())
    with ExitStack() as stack:
        pairs = {}
        for batch, graph in build_network(source.read(), [1, 8, 32]).graphs.items():
            x = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
            builds = (partial(rebuild, graph), torchvision_resnet50)
            cases = (Case(build, [x], Precision.FP16, "cuda:0") for build in builds)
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
