import numpy as np
import pytest

from gpu.graph import ir
from tests.devices import network_of
from tests.onnx_models import Builder, cross_stage_network, mobile_network, residual_network


def nodes_of(model):
    [graph] = network_of(model, [2]).graphs.values()
    return {node.name: node for node in graph.nodes}


def test_a_residual_network_keeps_no_pointwise_step():
    nodes = nodes_of(residual_network())
    convolutions = {name: node for name, node in nodes.items() if isinstance(node.op, ir.Conv)}
    assert [(name, "residual" in n.reads, n.op.epilogue.activation) for name, n in convolutions.items()] == [
        ("stem", False, "relu"),
        ("reduce", False, "relu"),
        ("middle", False, "relu"),
        ("projection", False, "none"),
        ("expand", True, "relu"),
        ("first", False, "relu"),
        ("second", True, "relu"),
        ("classifier", False, "none"),
    ]
    assert not any(isinstance(node.op, ir.Map) and node.op.formula.steps for node in nodes.values())


def test_a_tensor_that_is_also_an_output_is_not_fused_away():
    b = Builder()
    y = b.conv(b.input("N", 8, 4, 4), 8, 8, name="conv")
    assert nodes_of(b.model(y, b.Relu(y)))["conv"].op.epilogue.activation == "none"


def test_a_node_that_no_output_needs_is_dropped():
    b = Builder()
    y = b.conv(b.input("N", 8, 4, 4), 8, 8, name="conv")
    b.conv(y, 8, 8, name="unused")
    nodes = nodes_of(b.model(b.Relu(y)))
    assert "unused" not in nodes
    assert nodes["conv"].op.epilogue.activation == "relu"


def test_rgb_gets_a_fourth_channel():
    assert nodes_of(residual_network())["stem"].reads["x"].shape[1] == 4


def number(value):
    return np.array(float(value))


@pytest.mark.parametrize(
    "activation",
    [
        lambda b, x: b.Mul(x, b.Sigmoid(x)),
        lambda b, x: b.Clip(x, number(0), number(6)),
        lambda b, x: b.PRelu(x, b.normal(8, 1, 1)),
        lambda b, x: b.Mul(x, b.HardSigmoid(x)),
        lambda b, x: b.Div(b.Mul(x, b.Clip(b.Add(x, number(3)), number(0), number(6))), number(6)),
        lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, number(2**0.5))), number(1))), number(0.5)),
        lambda b, x: b.norm(b.LeakyRelu(x), 8),
    ],
)
def test_an_activation_is_its_convolutions_epilogue_however_it_was_written(activation):
    b = Builder()
    y = b.conv(activation(b, b.norm(b.conv(b.input("N", 8, 4, 4), 8, 8, name="first"), 8)), 8, 8, name="y")
    assert list(nodes_of(b.model(y))) == ["first/pack", "first", "y", "y/unpack"]


def test_an_elementwise_chain_is_one_step_through_views_and_into_the_output():
    b = Builder()
    x = b.Transpose(b.Exp(b.input("N", 4, 6)), perm=[0, 2, 1])
    y = b.Sqrt(b.Add(b.Reshape(x, np.array([0, 2, 3, 4])), b.normal(4) ** 2))
    assert len(nodes_of(b.model(b.Mul(y, b.Tanh(y))))) == 1


def test_concat_and_split_between_convolutions_copy_nothing():
    assert [name for name, node in nodes_of(cross_stage_network()).items() if node.is_copy] == ["y/unpack"]


def test_squeeze_excite_adds_no_pass_over_its_tensor():
    nodes = nodes_of(mobile_network())
    assert "mean_y" in nodes["depthwise"].writes
    assert nodes["project"].reads.keys() == {"x", "gate", "residual"}
    assert [name for name, node in nodes.items() if isinstance(node.op, ir.Map)] == ["y/unpack"]


def test_a_convolution_does_the_padding_of_a_pad_of_zeros_before_it():
    b = Builder()
    x = b.Pad(b.input("N", 8, 4, 4), np.array([0, 0, 0, 1, 0, 0, 2, 3]))
    nodes = nodes_of(b.model(b.Conv(x, b.normal(8, 8, 3, 3), name="y")))
    assert (len(nodes), nodes["y"].op.window.pad_before, nodes["y"].op.window.pad_after) == (
        3,
        (0, 1),
        (2, 3),
    )
