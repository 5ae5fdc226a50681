"""Small graphs of kinds that exporters and optimisers really write. Each runs whole on the device."""

import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from gpu.errors import ModelError
from gpu.graph.onnx_file import file_precision, read_model
from tests.devices import assert_matches_reference, network_of, plan_of, run_with_plan
from tests.onnx_models import Builder


def whole(device, model, precision="fp32"):
    steps = assert_matches_reference(device, model, precision)
    assert [step.name for step in steps if not step.is_captured] == []
    return steps


def outputs_of(device, model, x, precision="fp32"):
    outputs, steps = run_with_plan(device, model, {"x": np.array(x, "float32")}, precision)
    assert all(step.is_captured for step in steps)
    return [y.tolist() for y in outputs.values()]


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return read_model(folder / "model.onnx")


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_a_norm_between_a_concat_and_a_pool_leaves_no_float64(device, precision):
    b = Builder()
    x = b.input("N", 8, 4, 4)
    model = b.model(b.GlobalAveragePool(b.Relu(b.norm(b.Concat(x, b.conv(x, 8, 8), axis=1), 16))))
    launches = [step.choice.launch for step in whole(device, model, precision) if step.choice.launch]
    assert "float64" not in {dtype for launch in launches for _, dtype in launch.kernel.pointers}


def test_nodes_out_of_order_are_sorted_and_a_cycle_is_named(device, tmp_path):
    b = Builder()
    y = b.Relu(b.conv(b.Neg(b.input("N", 8, 2, 2), name="first"), 8, 8))
    b.nodes.reverse()
    whole(device, saved(b.model(y), tmp_path))
    b.nodes[-1].input[0] = y
    with pytest.raises(ModelError, match="cycle"):
        saved(b.model(y), tmp_path)


@pytest.mark.parametrize(
    ("called", "given", "expected"),
    [("Leaky", {}, -0.5), ("Leaky", {"slope": 0.25}, -0.25), ("Outer", {}, -0.5)],
)
def test_a_local_functions_default_attribute_applies(device, called, given, expected):
    def function(name, node, attribute, **defined):
        node.attribute.append(helper.make_attribute_ref(attribute, onnx.AttributeProto.FLOAT))
        node.attribute[0].ref_attr_name = "slope"
        return helper.make_function("local", name, ["a"], ["b"], [node], model.opset_import, **defined)

    b = Builder()
    model = b.model(getattr(b, called)(b.input(1), domain="local", **given))
    model.opset_import.append(helper.make_opsetid("local", 1))
    default = helper.make_attribute("slope", 0.5)
    model.functions.extend(
        [
            function(
                "Leaky", helper.make_node("LeakyRelu", ["a"], ["b"]), "alpha", attribute_protos=[default]
            ),
            function(
                "Outer",
                helper.make_node("Leaky", ["a"], ["b"], domain="local"),
                "slope",
                attributes=["slope"],
            ),
        ]
    )
    assert outputs_of(device, model, [-1]) == [[expected]]


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_quotient_that_is_rounded_is_exact(device, precision):
    b = Builder()
    model = b.model(b.Floor(b.Div(b.input(300), np.array(41.0))))
    assert outputs_of(device, model, 41 * np.arange(1, 301), precision) == [list(range(1, 301))]


def test_a_cast_through_float16_rounds(device):
    b = Builder()
    model = b.model(b.Cast(b.Cast(b.input(1), to=onnx.TensorProto.FLOAT16), to=onnx.TensorProto.FLOAT))
    assert outputs_of(device, model, [2049]) == [[2048]]


def test_a_file_that_onnx_runtime_optimised_gets_the_plain_files_plan(tmp_path):
    b = Builder()
    x = b.conv(b.Relu(b.conv(b.input("N", 8, 4, 4), 8, 16)), 16, 8)
    plain, options = b.model(b.Mul(x, b.Sigmoid(x))), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(plain.SerializeToString(), options)
    optimised = read_model(tmp_path / "optimised.onnx")
    assert {"FusedConv", "QuickGelu"} <= {node.op_type for node in optimised.graph.node}
    ours, theirs = (
        [step.problem for step in plan_of(network_of(m)).programs[0].steps] for m in (plain, optimised)
    )
    assert ours == theirs


def test_nan_after_a_softmax_is_replaced(device):
    b = Builder()
    x = b.Softmax(b.input(2, 2))
    model = b.model(b.Where(b.IsNaN(x), np.array(0.0), x))
    assert outputs_of(device, model, [[-np.inf, -np.inf], [1, 1]]) == [[[0, 0], [0.5, 0.5]]]


def test_of_equal_scores_the_lower_index_is_first(device):
    b = Builder()
    x = b.input(1, 6)
    best = b.TopK(x, np.array([4]), outputs=2)[1]
    model = b.model(best, b.GatherElements(x, best, axis=1), dtype=["int64", "float32"])
    assert outputs_of(device, model, [[1, 3, 2, 3, 2, 3]]) == [[[1, 3, 5, 2]], [[3, 3, 3, 2]]]


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_a_predicted_flow_warps_an_image(device, mode, padding):
    b = Builder()
    x = b.input("N", 3, 5, 6)
    flow = b.Transpose(b.conv(x, 3, 2), perm=[0, 2, 3, 1])
    whole(device, b.model(b.GridSample(x, flow, mode=mode, padding_mode=padding)))


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_volume_goes_down_and_up_again(device, precision):
    b = Builder()
    x = b.Conv(b.input("N", 2, 4, 6, 4), b.normal(8, 2, 3, 3, 3) / 7, b.normal(8), pads=[1] * 6)
    x = b.MaxPool(
        b.Relu(b.InstanceNormalization(x, b.normal(8), b.normal(8))), kernel_shape=[2] * 3, strides=[2] * 3
    )
    x = b.ConvTranspose(x, b.normal(8, 4, 3, 2, 2) / 4, strides=[2] * 3)
    x = b.AveragePool(x, kernel_shape=[3, 2, 2], pads=[1, 0, 0] * 2)
    whole(device, b.model(b.Resize(x, "", np.array([1.0, 1, 2, 2, 2]), mode="linear")), precision)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_style_vector_scales_a_convolutions_weights(device, precision):
    b = Builder()
    x = b.input(1, 8, 4, 4)
    weights = b.Mul(b.normal(16, 8, 3, 3) / 8, b.Sigmoid(b.GlobalAveragePool(x)))
    whole(device, b.model(b.Relu(b.Conv(x, weights, b.normal(16), pads=[1] * 4))), precision)


def test_a_constant_that_the_batch_repeats_is_stored_once():
    b = Builder()
    x = b.conv(b.input("N", 8, 128, 128), 8, 8)
    model = b.model(b.Mul(x, b.Sin(b.Expand(b.normal(1, 8, 128, 128), b.Shape(x)))))
    one, many = (plan_of(network_of(model, batches)).arena.nbytes for batches in ([1], [1, 2, 4]))
    assert many == one


def test_a_bucket_with_too_large_a_tensor_is_left_out():
    b = Builder()
    model = b.model(b.Relu(b.conv(b.input("N", 8, 32, 32), 8, 64, 1)))
    assert network_of(model, [1, 2**14, 2**15]).buckets == (1, 2**14)


def test_a_files_precision_is_that_of_most_of_its_weights():
    b = Builder("float16")
    x = b.MatMul(b.input("N", 64), b.normal(64, 64))
    b.dtype = np.dtype("float32")
    x = b.Reshape(b.Cast(x, to=onnx.TensorProto.FLOAT), np.array([-1, 4, 4, 4]))
    assert file_precision(b.model(b.conv(x, 4, 4, 1))) == "fp16"


def test_an_assignment_to_a_slice_never_builds_its_grid_of_indices(device):
    """As PyTorch exports x[:, 1:] = -x[:, 1:]."""
    b = Builder()
    x = b.input("N", 40000)
    rows = b.Range(np.array(0), b.Gather(b.Shape(x), np.array(0)), np.array(1))
    axes = [b.Unsqueeze(rows, np.array([1])), b.weight(np.arange(1, 40000))]
    shape = b.Shape(b.Add(*axes))
    indices = b.Concat(*(b.Unsqueeze(b.Expand(each, shape), np.array([-1])) for each in axes), axis=-1)
    model = b.model(
        b.ScatterND(x, indices, b.Neg(b.Slice(x, np.array([1]), np.array([40000]), np.array([1]))))
    )
    whole(device, model)
    network = network_of(model)
    tracemalloc.start()
    network.graph(((1000, 40000),))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20


def test_a_constant_is_resized_to_the_inputs_shape(device):
    b = Builder()
    x = b.input("N", 2, 5, 6)
    sizes = b.Concat(np.array([1, 2]), b.Shape(x, start=2), axis=0)
    whole(device, b.model(b.Add(x, b.Resize(b.normal(1, 2, 3, 3), "", "", sizes, mode="cubic"))))


def test_a_classifier_takes_the_mean_of_a_float32_tensor(device):
    b = Builder()
    x = b.conv(b.input("N", 8, 3, 3), 8, 16)
    x = b.GlobalAveragePool(b.Div(x, b.ReduceMax(b.Abs(x), axes=[1])))
    whole(device, b.model(b.Gemm(b.Flatten(x), b.normal(16, 8))), "fp16")


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_residual_may_be_a_slice_of_a_wider_tensor_than_the_output(device, precision):
    b = Builder()
    kept, x = b.Split(b.conv(b.input("N", 8, 5, 5), 8, 64, 1), axis=1, outputs=2)
    x = b.Add(b.conv(x, 32, 32, 1), x)
    whole(
        device, b.model(b.conv(b.Concat(kept, b.Add(b.conv(x, 32, 32, 1), x), axis=1), 64, 8, 1)), precision
    )
