"""Hub models with no ONNX file, from an offline cache of small models with random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from tests import photos
from tests.libraries import cases
from tests.library_answers import assert_agrees
from tests.servers import convserve, serving

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of hf:owner/net."""
    cached, commit = tmp_path / "hub/models--owner--net", "0" * 40
    (folder := cached / "snapshots" / commit).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    for name, value in {
        "HF_HUB_CACHE": cached.parent,
        "HF_HUB_OFFLINE": 1,
        "CONVSERVE_CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    return folder


def save_convnext(folder):
    torch.manual_seed(0)
    config = transformers.ConvNextConfig(
        hidden_sizes=[8] * 4, depths=[1] * 4, initializer_range=0.3, **cases.LABELS
    )
    transformers.ConvNextForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessor(size=64).save_pretrained(folder)


def test_a_model_is_exported_once_and_no_process_of_the_server_has_pytorch(snapshot):
    save_convnext(snapshot)
    cases.pipeline_answer(snapshot, "image-classification", snapshot, cases.write_photo(snapshot))
    for is_first in (True, False):
        with serving("hf:owner/net", "--device", "cpu") as server:
            assert ("Exporting hf:owner/net" in server.log) == is_first
            assert "requests are merged" in server.log
            assert_agrees(server, "net", snapshot)
            for pid in (server.process.pid, *server.pids()):
                assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()


def test_a_timm_model_with_no_classifier_gives_its_embedding(snapshot):
    model = timm.create_model("test_convnext", num_classes=0).eval()
    timm.models.save_for_hf(model, snapshot, safe_serialization=True)
    result = convserve("predict", "hf:owner/net", photos.CAT, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(Image.open(photos.CAT).convert("RGB"))[None])[0].detach()
    np.testing.assert_allclose(json.loads(result.stdout)["embedding"], expected, atol=0.01)


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"architectures": ["OwnNet"], "model_type": "own"}, "never runs a repository's own code"),
        ({"depths": [2] * 4}, "its weights lack"),
    ],
)
def test_a_failed_export_says_why_runs_none_of_the_repositorys_code_and_leaves_nothing(
    snapshot, tmp_path, changes, says
):
    save_convnext(snapshot)
    (snapshot / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own_code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.OwnNet"}}
    config = json.loads((snapshot / "config.json").read_text())
    (snapshot / "config.json").write_text(json.dumps(config | own_code | changes))
    result = convserve("plan", "hf:owner/net")
    assert result.returncode == 1
    assert says in result.stderr
    assert [*tmp_path.glob("ran"), *tmp_path.glob("exports/*/*/")] == []
