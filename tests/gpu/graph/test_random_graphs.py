import pytest

from tests.devices import assert_matches_reference, compile_ahead, network_of
from tests.random_graphs import random_graph

SEEDS = {"fp32": range(24), "fp16": range(24, 36)}


@pytest.fixture(scope="module")
def prepared(device):
    for precision, seeds in SEEDS.items():
        compile_ahead(device, (network_of(random_graph(seed), [2]) for seed in seeds), precision)
    return device


@pytest.mark.parametrize(("precision", "seed"), [(p, seed) for p, seeds in SEEDS.items() for seed in seeds])
def test_a_random_graph_matches_onnx_runtime(prepared, precision, seed):
    steps = assert_matches_reference(prepared, random_graph(seed), precision)
    assert all(step.choice.provider != "host" for step in steps)
