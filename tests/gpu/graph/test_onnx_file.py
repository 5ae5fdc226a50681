import numpy as np
import onnx
import pytest

from gpu.errors import ModelError
from gpu.graph.onnx_file import ends_in_probabilities, read_model, signature
from tests.devices import network_of, plan_of
from tests.onnx_models import Builder, random_inputs, reference, residual_network


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(residual_network(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_data_is_read_through_a_symlink(external, tmp_path):
    (tmp_path / "weights.bin").rename(tmp_path / "blob")
    (tmp_path / "weights.bin").symlink_to(tmp_path / "blob")
    inputs = random_inputs(residual_network())
    assert np.array_equal(
        reference(read_model(external), inputs)["y"], reference(residual_network(), inputs)["y"]
    )


def test_missing_or_short_external_data_is_named(external, tmp_path):
    (tmp_path / "weights.bin").write_bytes(b"short")
    with pytest.raises(ModelError, match=r"weights\.bin is cut off"):
        read_model(external)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"weights\.bin: No such file"):
        read_model(external)


def test_external_data_must_lie_in_the_models_folder(external):
    external.write_bytes(external.read_bytes().replace(b"weights.bin", b"../ghts.bin"))
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_model(external)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no graph"),
        (b"<html>404</html>", "not an ONNX model"),
        (b"version https://git-lfs.x/v1\n", "Git LFS"),
    ],
)
def test_a_file_that_is_no_model_says_so(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        read_model(tmp_path / "model.onnx")


def test_weights_that_are_listed_as_inputs_are_not_inputs():
    model = residual_network()
    weight = model.graph.initializer[0]
    model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    assert [spec.name for spec in signature(model).inputs] == ["x"]


@pytest.mark.parametrize("softmax", [False, True])
def test_a_final_softmax_is_noticed(softmax):
    assert ends_in_probabilities(residual_network(softmax=softmax)) == softmax


@pytest.mark.slow
def test_a_model_with_more_weights_than_a_protobuf_holds_is_planned(tmp_path):
    b, side = Builder(), 11600
    x = b.input(1, side)
    for index in range(5):
        x = b.MatMul(x, f"large{index}")
        weight = onnx.TensorProto(name=f"large{index}", data_type=onnx.TensorProto.FLOAT, dims=[side, side])
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="weights")
        b.weights.append(weight)
    np.eye(side, dtype="float32").tofile(tmp_path / "weights")
    (tmp_path / "model.onnx").write_bytes(b.model(x).SerializeToString())
    network = network_of(read_model(tmp_path / "model.onnx"))
    np.testing.assert_array_equal(network.probe.outputs[x], network.probe.inputs["x"])
    assert plan_of(network, "tf32").arena.nbytes > 2.5 * 2**30
