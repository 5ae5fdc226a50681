import pytest

from tests.onnx_models import random_inputs, reference, relative_error, residual_network, save
from tests.servers import outputs_of

MODEL = residual_network()


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    return save(MODEL, tmp_path_factory.mktemp("models") / "net.onnx")


def answers_rightly(server, name="net"):
    inputs = random_inputs(MODEL)
    return relative_error(outputs_of(server.infer(name, inputs))["y"], reference(MODEL, inputs)["y"]) < 1e-5
