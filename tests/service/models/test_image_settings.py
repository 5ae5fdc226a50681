"""Published image settings, and the config file's over them. tests/libraries compares the tensors."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper
from PIL import Image
from pydantic import ValidationError

from gpu.graph.onnx_file import DYNAMIC
from service.config.image import ImageSettings
from service.config.settings import Settings
from service.models.source import resolve_models
from service.tasks.geometry import fit
from service.tasks.preprocess import ImageInput, to_tensor
from tests.onnx_models import residual_network, save
from tests.task_models import ULTRALYTICS, with_metadata

ANY = (DYNAMIC, DYNAMIC)
DETR = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 800, "longest_edge": 1333}}


@pytest.fixture
def source_of(tmp_path):
    def source_of(config=None, metadata=None, **own):
        path = save(with_metadata(residual_network(), metadata or {}), tmp_path / "net.onnx")
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(config or {}))
        return resolve_models([str(path)], Settings(models={"net": {"image": own}}))[0]

    return source_of


@pytest.mark.parametrize(
    ("config", "own", "model_size", "size", "window"),
    [
        (DETR, {}, ANY, (800, 1202), (0, 0, 1202, 800)),
        (DETR, {}, (640, 640), (640, 640), (0, 0, 640, 640)),
        (DETR, {"size": 500}, ANY, (500, 500), (0, 0, 500, 500)),
        (DETR, {"resize_to": 300}, ANY, (300, 451), (0, 0, 451, 300)),
        (DETR, {"resize": "contain", "size": 451}, ANY, (451, 451), (0, 75, 451, 300)),
        ({"size": {"longest_edge": 1024}}, {}, ANY, (681, 1024), (0, 0, 1024, 681)),
        ({"size": {"max_height": 100, "max_width": 200}}, {}, ANY, (100, 150), (0, 0, 150, 100)),
    ],
)
def test_a_451_by_300_photo_is_seen_whole(source_of, config, own, model_size, size, window):
    geometry = fit((451, 300), model_size, source_of(config, **own).image)
    assert (geometry.size, geometry.window, geometry.box) == (size, window, (0, 0, 451, 300))


@pytest.mark.parametrize(
    ("config", "values"),
    [
        ({"feature_extractor_type": "MobileViTFeatureExtractor", "image_mean": 9}, [0, 0.4, 1]),
        ({"image_processor_type": "EfficientNetImageProcessorFast"}, [2, -0.4, -2]),
        ({"rescale_offset": True, "rescale_factor": 1 / 127.5, "image_mean": None}, [1, -0.2, -1]),
        ({"image_processor_type": "ViTImageProcessor", "image_mean": None, "resample": None}, [1, -0.2, -1]),
    ],
)
def test_each_class_has_its_own_steps_on_values(source_of, config, values):
    target, orange = ImageInput("x", "float32", 1, 3, (4, 4), False), Image.new("RGB", (9, 9), (255, 102, 0))
    np.testing.assert_allclose(
        to_tensor(orange, target, source_of(config).image)[0, :, 2, 2], values, atol=1e-6
    )


@pytest.mark.parametrize(
    ("given", "name"), [(None, "bilinear"), (1, "lanczos"), ("Resampling.BICUBIC", "bicubic")]
)
def test_resample_is_a_number_a_name_or_null(source_of, given, name):
    assert source_of({"resample": given}).image.resample == name


@pytest.mark.parametrize(
    ("config", "metadata", "says"),
    [
        ({"image_processor_type": "OwnProcessor"}, None, "'OwnProcessor' is not supported"),
        ({"size": 8, "do_thumbnail": True}, None, "do_thumbnail is not supported"),
        ({"size": {"max_pixels": 9}}, None, "the size"),
        (
            {"size": 8, "do_center_crop": True, "crop_size": 6, "do_pad": True, "pad_size": 9},
            None,
            "after a crop",
        ),
        (None, ULTRALYTICS | {"imgsz": "open('x')"}, "metadata cannot be read"),
    ],
)
def test_what_is_not_supported_is_named_unless_the_config_file_stands_in(source_of, config, metadata, says):
    assert says in source_of(config, metadata).image_problem
    source = source_of(config, metadata, size=5)
    assert (source.image_problem, source.image) == ("", ImageSettings(size=5))


def test_a_yolov5_classifier_gets_no_detectors_letterbox(tmp_path):
    model = with_metadata(residual_network(), {"stride": 32, "names": ["a"] * 10})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", 10]))
    [source] = resolve_models([str(save(model, tmp_path / "net.onnx"))], Settings())
    assert "YOLOv5's classifiers" in source.image_problem


def test_a_key_that_the_class_does_not_read_is_logged(source_of, caplog):
    with caplog.at_level("INFO"):
        source_of({"image_processor_type": "ViTImageProcessor", "crop_pct": 0.9, "do_reduce_labels": True})
    assert "change nothing: crop_pct." in caplog.text


def test_a_size_makes_a_dynamic_yolos_letterbox_square(source_of):
    sizes = [
        fit((300, 100), ANY, source_of(None, ULTRALYTICS, **own).image).size for own in ({}, {"size": 96})
    ]
    assert sizes == [(32, 64), (96, 96)]


@pytest.mark.parametrize(
    "keys",
    [
        {"keep_aspect": True, "resize": "contain"},
        {"resize_to": 8, "crop_fraction": 0.9},
        {"antialias": False, "resample": "bicubic"},
        {"output_range": (1, 1)},
    ],
)
def test_keys_that_contradict_each_other_are_refused(keys):
    with pytest.raises(ValidationError):
        ImageSettings(**keys)
