import numpy as np
import onnx
import pytest

from gpu.errors import UnsupportedModelError
from gpu.graph.network import buckets, build_network
from tests.onnx_models import Builder, residual_network


@pytest.mark.parametrize(("most", "expected"), [(1, (1,)), (8, (1, 2, 4, 8)), (12, (1, 2, 4, 8, 12))])
def test_buckets_are_the_powers_of_two_and_the_maximum(most, expected):
    assert buckets(most) == expected


@pytest.mark.parametrize("batch", ["N", "?", None, -1, "2*n + 1"])
def test_any_spelling_of_a_dynamic_batch_can_be_merged(batch):
    network = build_network(residual_network(batch), [1, 4])
    assert network.mergeable
    assert list(network.graphs) == [1, 4]
    assert network.signature.outputs[0].dims == (-1, 10)


def test_a_fixed_batch_has_one_graph_and_is_not_merged():
    network = build_network(residual_network(3), [1, 4])
    assert not network.mergeable
    assert list(network.graphs) == [3]
    assert network.signature.outputs[0].dims == (3, 10)


def scaled_by_batch_size(b, x):
    return b.Mul(x, b.Cast(b.Gather(b.Shape(x), np.array(0)), to=onnx.TensorProto.FLOAT))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda b, x: b.Tanh(x, name="odd"), "the Tanh node 'odd' has no GPU kernel"),
        (lambda b, x: b.Conv(x, b.normal(4, 1, 1, 1), group=4), "grouped"),
        (lambda b, x: b.Conv(x, b.normal(4, 5, 1, 1)), "weights do not fit"),
        (lambda b, x: b.Conv(x, b.normal(4, 4, 3, 3)), "output is empty"),
        (lambda b, x: b.Relu(x, alpha=2.0), "alpha"),
        (lambda b, x: b.Relu(x, domain="com.example"), "com.example"),
        (lambda b, x: b.Reshape(x, np.array([1, -1])), "moves data"),
        (lambda b, x: b.Softmax(b.Flatten(x), axis=0), "across the batch"),
        (lambda b, x: b.Sub(x, b.ReduceMean(x, axes=[0])), "other axes"),
        (lambda b, x: b.Add(x, b.normal(2, 4, 1, 1)), "another axis"),
        (scaled_by_batch_size, "input's size"),
    ],
)
def test_what_has_no_kernel_or_mixes_rows_is_refused_by_name(make, cause):
    b = Builder()
    with pytest.raises(UnsupportedModelError, match=cause) as refusal:
        build_network(b.model(make(b, b.input("N", 4, 1, 1))), [1])
    assert refusal.value.reason == "unsupported_operator"


def test_a_dynamic_height_has_a_reason_of_its_own():
    b = Builder()
    with pytest.raises(UnsupportedModelError) as refusal:
        build_network(b.model(b.Relu(b.input("N", 3, "H", 8))), [1])
    assert refusal.value.reason == "dynamic_shape"


def test_nodes_of_one_name_keep_their_own_weights():
    model = residual_network()
    for node in model.graph.node:
        node.name = "same"
    nodes = build_network(model, [1]).graphs[1].nodes
    assert len({node.name for node in nodes}) == len(nodes) == 12
