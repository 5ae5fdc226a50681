"""The predict route against each library's own pipeline. `-s` shows how closely they agree."""

import shutil

import pytest

from tests.libraries import cases
from tests.library_answers import FOLDER, assert_agrees
from tests.servers import serving

# PyTorch's exporters and Ultralytics warn of much that concerns neither the models nor convserve.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", cases.SMALL_CASES)
def test_a_librarys_architecture_gets_that_librarys_answer(name):
    shutil.rmtree(folder := FOLDER / name, ignore_errors=True)
    folder.mkdir(parents=True)
    cases.SMALL_CASES[name](folder)
    (folder / "model.safetensors").unlink(missing_ok=True)
    with serving(folder, "--device", "cpu") as server:
        print(f"\n{name}: {assert_agrees(server, name, folder)}")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("repo", "task"),
    [
        ("microsoft/resnet-50", "image-classification"),
        ("facebook/dinov2-small", "image-feature-extraction"),
        ("facebook/detr-resnet-50", "object-detection"),
    ],
)
def test_a_trained_model_from_the_hub_gets_its_pipelines_answer(tmp_path, repo, task):
    cases.pipeline_answer(tmp_path, task, repo, cases.write_photo(tmp_path))
    with serving(f"model=hf:{repo}", "--device", "cpu") as server:
        print(f"\n{repo}: {assert_agrees(server, 'model', tmp_path)}")
