"""The predict route against each library's own pipeline. `-s` shows how closely they agree."""

import shutil

import pytest
from huggingface_hub import hf_hub_download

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
def test_a_trained_model_from_the_hub_gets_its_pipelines_answer(cache_dir, repo, task):
    shutil.rmtree(folder := FOLDER / repo.partition("/")[2], ignore_errors=True)
    folder.mkdir(parents=True)
    cases.pipeline_answer(folder, task, repo, cases.write_photo(folder))
    with serving(f"model=hf:{repo}", "--device", "cpu") as server:
        print(f"\n{repo}: {assert_agrees(server, 'model', folder)}")
    exported = next(cache_dir.glob(f"exports/{repo.replace('/', '--')}/*/model.onnx"), None)
    shutil.copy(exported or hf_hub_download(repo, "model.safetensors"), folder)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(hf_hub_download(repo, name), folder)
