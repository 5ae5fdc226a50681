import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from gpu.errors import UserError
from service.config.settings import Settings
from service.models.hub import HubReference
from service.models.source import resolve_models
from service.tasks import images, preprocess
from tests import photos
from tests.devices import network_of
from tests.onnx_models import reference, residual_network, save


@pytest.fixture
def path(tmp_path):
    return save(residual_network(), tmp_path / "parts" / "net.onnx")


def resolve(*arguments, **settings):
    return resolve_models([str(argument) for argument in arguments], Settings(**settings))


def test_a_name_comes_from_the_file_the_folder_or_the_argument(path):
    sources = resolve(path, path.parent, f"mine={path}")
    assert [(source.name, source.path) for source in sources] == [
        ("net", path),
        ("parts", path),
        ("mine", path),
    ]


def test_the_config_files_models_are_served_when_none_is_named(path):
    models = {"a": {"source": str(path)}, "b": {"source": str(path), "precision": "bf16"}}
    assert [source.name for source in resolve(models=models)] == ["a", "b"]
    assert [source.settings.precision for source in resolve("b", models=models)] == ["bf16"]


def test_a_model_that_is_absent_or_named_twice_is_refused(path):
    with pytest.raises(UserError, match=r"there is no .*absent\.onnx"):
        resolve("absent.onnx")
    with pytest.raises(UserError, match="two models are named 'net'"):
        resolve(path, path)
    with pytest.raises(UserError, match="must hold one ONNX file"):
        resolve(path.parents[1])
    with pytest.raises(UserError, match="hf:OWNER/REPO"):
        resolve("hf:resnet")


def test_a_hub_reference_has_an_optional_file_and_revision():
    assert HubReference.parse("hf:a/b.c") == HubReference("a/b.c", "b.c", None, None)
    assert HubReference.parse("hf:a/b/onnx/m.onnx@refs/pr/1") == HubReference(
        "a/b", "b", "onnx/m.onnx", "refs/pr/1"
    )


def test_labels_come_from_the_settings_then_labels_txt_then_config_json(path):
    path.with_name("config.json").write_text(json.dumps({"id2label": {"1": "one", "0": "zero"}}))
    assert resolve(path)[0].labels_of(["y"])["y"] == {0: "zero", 1: "one"}
    path.with_name("labels.txt").write_bytes("\ufeffbolt, hex\r\n\r\nmütze \r\n\r\n".encode())
    assert resolve(path)[0].labels == {0: "bolt, hex", 1: "", 2: "mütze"}
    assert resolve(path, models={"net": {"labels": ["own"]}})[0].labels == {0: "own"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"size": 224, "crop_pct": 0.875, "resample": 3}, ((224, 224), True, 0.875, "bicubic")),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.875}, ((384, 384), False, 1, "bilinear")),
        ({"size": {"height": 32, "width": 48}}, ((32, 48), False, 1, "bilinear")),
        (
            {
                "size": {"shortest_edge": 256},
                "do_center_crop": True,
                "crop_size": {"height": 224, "width": 224},
            },
            ((224, 224), True, 0.875, "bilinear"),
        ),
    ],
)
def test_image_settings_come_from_the_preprocessor_config_and_the_settings(path, config, expected):
    path.with_name("preprocessor_config.json").write_text(json.dumps(config | {"image_mean": [1, 2, 3]}))
    image = resolve(path, models={"net": {"image": {"std": 2}}})[0].image
    assert (image.size, image.keep_aspect, image.crop_fraction, image.resample) == expected
    assert (image.mean, image.std) == ((1, 2, 3), (2,))


@pytest.mark.parametrize("text", ["{", "[]", '{"size": -9}', '{"image_std": [0, 0, 0]}'])
def test_unusable_image_settings_name_their_file(path, text):
    path.with_name("preprocessor_config.json").write_text(text)
    with pytest.raises(UserError, match=r"preprocessor_config\.json"):
        resolve(path)


def test_weights_that_do_not_match_their_config_are_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18"}')
    save_file({"conv1.weight": np.zeros((4, 3, 7, 7), "float32")}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"not the ResNet that its config\.json describes: no 'bn1\.weight'"):
        resolve(tmp_path)[0].read()


@pytest.mark.hub
@pytest.mark.parametrize(
    ("repo", "convolutions"), [("timm/resnet18.a1_in1k", 20), ("microsoft/resnet-50", 53)]
)
def test_a_hub_resnet_and_its_folder_name_a_cat_and_fit_the_gpu_path(repo, convolutions):
    [from_hub] = resolve(f"hf:{repo}")
    [source] = resolve(from_hub.path)
    model = source.read()
    network = network_of(model)
    assert sum(node.op_type == "Conv" for node in network.graph(network.probe.shapes).nodes) == convolutions
    target = preprocess.image_input(network.signature)
    x = preprocess.to_tensor(images.decode(photos.CAT.read_bytes()), target, source.image)
    assert (
        "cat" in source.labels_of(["logits"])["logits"][reference(model, {target.name: x})["logits"].argmax()]
    )
