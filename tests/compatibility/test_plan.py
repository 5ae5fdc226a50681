"""The keys of the plan's JSON document, from `convserve plan --json` and from the plan route."""

import json

import pytest

from tests.compatibility.released import key_paths, missing
from tests.onnx_models import Builder, recurrent_network, residual_network, save


@pytest.fixture
def plan(run):
    def plan(*arguments):
        result = run("plan", *arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return plan


def test_a_plan_for_an_h100_keeps_its_keys(plan, tmp_path):
    """A node on the host and a kernel that needs workspace bring out the keys that only some steps have."""
    wide, recurrent = residual_network(width=128), recurrent_network()
    models = save(wide, tmp_path / "a.onnx"), save(recurrent, tmp_path / "b.onnx")
    flags = "--for-h100 --max-batch-size 1 --precision fp16 --workspace-limit 1KiB"
    documents = plan(*models, *flags.split())
    assert [document["schema_version"] for document in documents] == [1, 1]
    assert missing("plan-command.txt", [path for each in documents for path in key_paths(each)]) == []


def test_one_models_plan_is_an_object_and_not_a_list(plan, tmp_path):
    document = plan(save(residual_network(), tmp_path / "a.onnx"), "--for-h100", "--max-batch-size", 1)
    assert (document["model"], document["version"]) == ("a", "1")


def test_the_plan_route_keeps_its_keys(server):
    assert missing("plan-route.txt", key_paths(server.http.get("/v2/models/resnet/plan").json())) == []


@pytest.mark.gpu
def test_a_plan_that_was_measured_keeps_its_keys(plan, tmp_path):
    b = Builder()
    model = save(b.model(b.conv(b.input("N", 64, 8, 8), 64, 64, 1, name="y")), tmp_path / "a.onnx")
    flags = "--device cuda --max-batch-size 1 --precision fp16 --planner tuned --l2-pinning on"
    assert missing("plan-measured.txt", key_paths(plan(model, *flags.split()))) == []
