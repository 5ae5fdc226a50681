from gpu.graph import ir
from gpu.graph.network import build_network
from tests.onnx_models import Builder, residual_network


def nodes_of(model):
    return {node.name: node for node in build_network(model, [2]).graphs[2].nodes}


def test_a_residual_network_keeps_no_pointwise_step():
    nodes = nodes_of(residual_network())
    convolutions = {name: node.op.epilogue for name, node in nodes.items() if isinstance(node.op, ir.Conv)}
    assert [(name, e.residual, e.activation) for name, e in convolutions.items()] == [
        ("stem", False, "relu"),
        ("reduce", False, "relu"),
        ("middle", False, "relu"),
        ("projection", False, "none"),
        ("expand", True, "relu"),
        ("first", False, "relu"),
        ("second", True, "relu"),
        ("classifier", False, "none"),
    ]
    assert not any(isinstance(node.op, ir.Pointwise) for node in nodes.values())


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


def test_rgb_gets_a_fourth_channel_only_where_convolutions_alone_read_it():
    assert nodes_of(residual_network())["stem"].inputs[0].shape.c == 4
    b = Builder()
    x = b.input("N", 3, 4, 4)
    assert nodes_of(b.model(b.Add(b.conv(x, 3, 3, name="conv"), x)))["conv"].inputs[0].shape.c == 3
