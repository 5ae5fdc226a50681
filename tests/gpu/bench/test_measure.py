import json

import pytest

from tests.onnx_models import residual_network, save
from tests.servers import convserve

pytestmark = pytest.mark.gpu


def test_the_peer_computes_the_same_model(tmp_path):
    pytest.importorskip("torch")
    path = save(residual_network(size=32), tmp_path / "net.onnx")
    result = convserve("bench", path, "--precision", "fp16", "--batch", "3", "--against", "torch", "--json")
    assert result.returncode == 0, result.stderr
    [row] = json.loads(result.stdout)
    assert (row["model"], row["batch"], row["precision"]) == ("net", 3, "fp16")
    assert row["peer_difference"] < 1e-2
    assert row["speedup"] == pytest.approx(row["peer_us"] / row["device_us"], rel=0.01)
