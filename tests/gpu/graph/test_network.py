import numpy as np
import onnx
import pytest

from gpu.errors import InputError, ModelError, UnsupportedModelError
from gpu.graph.constants import with_usable_opset
from gpu.graph.ir import Conv
from gpu.graph.network import buckets
from tests.devices import network_of
from tests.onnx_models import Builder, residual_network, skip_network


@pytest.mark.parametrize(("most", "expected"), [(1, (1,)), (8, (1, 2, 4, 8)), (12, (1, 2, 4, 8, 12))])
def test_buckets_are_the_powers_of_two_and_the_maximum(most, expected):
    assert buckets(most) == expected


@pytest.mark.parametrize("batch", ["N", "?", None, -1, "2*n + 1"])
def test_any_spelling_of_a_dynamic_batch_can_be_merged(batch):
    network = network_of(residual_network(batch), [1, 4])
    assert list(network.graphs) == [((1, 3, 16, 16),), ((4, 3, 16, 16),)]
    assert network.padded(((3, 3, 16, 16),)) == ((4, 3, 16, 16),)
    assert network.signature.outputs[0].dims == (-1, 10)


def test_axes_of_one_name_may_have_different_lengths():
    b = Builder()
    network = network_of(b.model(b.conv(b.input("?", 3, "?", "?"), 3, 4, name="y")))
    assert network.graph(((2, 3, 5, 9),)).outputs["y"].shape == (2, 4, 5, 9)


def test_a_fixed_batch_has_one_graph_and_is_not_merged():
    network = network_of(residual_network(3), [1, 4])
    assert (network.buckets, list(network.graphs)) == ((), [((3, 3, 16, 16),)])
    assert network.signature.outputs[0].dims == (3, 10)


def test_named_shapes_are_planned_at_every_bucket_and_no_probe_shape_beside_them():
    network = network_of(skip_network(), [1, 2], [((1, 3, 4, 6),), ((1, 3, 8, 2),)])
    assert [dims for (dims,) in network.graphs] == [(1, 3, 4, 6), (2, 3, 4, 6), (1, 3, 8, 2), (2, 3, 8, 2)]


def test_a_size_that_the_model_cannot_take_is_refused_at_its_node():
    with pytest.raises(InputError, match=r"Concat node 'join', \[1, 8, 5, 4\] and \[1, 8, 4, 4\]"):
        network_of(skip_network()).graph(((1, 3, 5, 4),))
    with pytest.raises(ModelError, match="cannot take 1x3x5x4"):
        network_of(skip_network(), shapes=[((1, 3, 4, 4),), ((1, 3, 5, 4),)])


def test_a_model_that_takes_no_probe_shape_is_left_to_the_cpu_until_one_is_named():
    b = Builder()
    model = b.model(b.Add(b.input("N", "L"), b.normal(7)))
    with pytest.raises(UnsupportedModelError, match="--shape") as refusal:
        network_of(model)
    assert refusal.value.reason == "dynamic_shape"
    assert list(network_of(model, shapes=[((1, 7),)]).graphs) == [((1, 7),)]


def test_a_model_whose_convolutions_all_need_the_host_is_left_to_the_cpu():
    b = Builder()
    too_many_images = b.input(1 << 16, 4, 1, 2)
    model = b.model(b.Relu(b.Conv(too_many_images, b.normal(4, 2, 1, 2), group=2, name="whole")))
    with pytest.raises(UnsupportedModelError, match="'whole' needs the host") as refusal:
        network_of(model)
    assert refusal.value.reason == "unsupported_operator"


def test_nodes_of_one_name_keep_their_own_weights():
    b = Builder()
    model = b.model(b.conv(b.conv(b.input("N", 8, 4, 4), 8, 8), 8, 8))
    model.graph.node[1].name = f"{model.graph.node[0].name}/pack"
    [graph] = network_of(model).graphs.values()
    assert len({node.name for node in graph.nodes}) == len(graph.nodes) == 4


def test_weights_are_not_inputs_however_the_file_holds_them():
    b = Builder()
    weight = b.Constant(value=onnx.numpy_helper.from_array(np.ones((8, 8, 1, 1), "float32")))
    model = b.model(b.Conv(b.input("N", 8, 2, 2), weight, b.normal(8)))
    model.graph.input.append(onnx.helper.make_tensor_value_info("w0", onnx.TensorProto.FLOAT, [8]))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    network = network_of(model)
    assert [spec.name for spec in network.signature.inputs] == ["x"]
    assert sum(isinstance(node.op, Conv) for node in network.graph(((1, 8, 2, 2),)).nodes) == 1


def test_an_old_opset_is_converted_or_refused_in_one_line():
    b = Builder(opset=6)
    y = b.Add(b.conv(b.input(1, 3, 4, 4), 3, 4), b.normal(4), broadcast=1)
    converted = with_usable_opset(onnx.shape_inference.infer_shapes(b.model(y)))
    assert converted.opset_import[0].version == 7
    assert network_of(converted).signature.outputs[0].dims == (1, 4, 4, 4)
    with pytest.raises(ModelError, match="its opset 6 cannot be converted"):
        with_usable_opset(b.model(b.Mul(y, b.normal(4), broadcast=1, axis=1)))


def test_a_new_opset_is_refused_in_one_line():
    b = Builder(opset=99)
    with pytest.raises(ModelError, match=r"^[^\n]*[Oo]pset 99[^\n]*$"):
        network_of(b.model(b.Relu(b.input(1, 3))))
