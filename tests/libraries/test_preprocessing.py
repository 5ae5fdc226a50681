"""The input tensor against each library's own, on photos that are not square."""

import json

import numpy as np
import pytest
import timm.data
import transformers
from PIL import Image
from rapidocr_onnxruntime import RapidOCR
from transformers.models.auto import image_processing_auto, modeling_auto
from ultralytics.data.augment import LetterBox, classify_transforms

from gpu.graph.onnx_file import DYNAMIC
from service.config.image import ImageSettings
from service.models.image_processors import PROCESSORS
from service.models.image_settings import read_image_settings
from service.models.metadata import EmbeddedMetadata
from service.models.ultralytics import YoloMetadata
from service.tasks.preprocess import ImageInput, to_tensor
from tests import photos

CAT = Image.open(photos.CAT).convert("RGB")
IMAGES = [CAT, CAT.transpose(Image.Transpose.ROTATE_90).resize((317, 1003))]
HALVES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
VARIANTS = [
    ("Beit", {"size": 256, "do_center_crop": True, "crop_size": 224, "resample": 2}),
    ("Beit", {"size": {"height": 200, "width": 300}, "do_center_crop": True, "crop_size": [150, 131]}),
    ("Bit", {"size": {"shortest_edge": 256}}),
    ("Bit", {"do_center_crop": None, "do_normalize": None}),
    ("CLIP", {"size": 336, "crop_size": 336}),
    ("ConvNext", {"size": 224, "crop_pct": 0.9, **HALVES}),
    ("DeiT", {"do_resize": False}),
    ("Detr", {"size": 400, "max_size": 600}),
    ("Detr", {"size": {"max_height": 333, "max_width": 500}, "pad_size": {"height": 512, "width": 512}}),
    ("Detr", {"size": {"height": 320, "width": 480}, "do_normalize": False}),
    ("DPT", {"size": 518, "keep_aspect_ratio": True, "ensure_multiple_of": 14, **HALVES}),
    ("DPT", {"do_resize": False, "do_pad": True, "size_divisor": 14}),
    ("EfficientNet", {"size": 224, "resample": 0, **HALVES}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True, **HALVES}),
    ("EfficientNet", {"include_top": False, "rescale_offset": True, "do_normalize": False}),
    ("EfficientNet", {"do_normalize": False, **HALVES}),
    ("GLPN", {"size_divisor": 16, "resample": 3}),
    ("Levit", {"size": {"height": 240, "width": 250}}),
    ("Mask2Former", {"size": {"height": 384, "width": 370}}),
    ("MobileNetV2", {"size": {"shortest_edge": 545}, "crop_size": 513}),
    ("MobileViT", {"size": 288, "crop_size": 256, "do_normalize": True, **HALVES}),
    ("PoolFormer", {"size": {"height": 200, "width": 240}, "crop_size": [200, 240]}),
    ("RTDetr", {"size": {"max_height": 640, "max_width": 640}, "do_pad": True, "pad_size": [640, 640]}),
    ("Sapiens2", {"do_pad": True}),
    ("Segformer", {"size": 640, "reduce_labels": True, "do_center_crop": True, "crop_size": 100}),
    ("Swin2SR", {"pad_size": 4, "size_divisor": 4}),
    ("Swin2SR", {"do_pad": False}),
    ("ViT", {"do_normalize": False, "image_mean": None, "image_std": None}),
    ("ViT", {"do_rescale": False, "image_mean": 120, "image_std": 60, "size": [96, 160]}),
    ("ViT", {"size": {"max_height": 200, "max_width": 280}}),
    ("ViT", {"size": {"shortest_edge": 101}}),
    ("Yolos", {"size": {"shortest_edge": 512, "longest_edge": 864}}),
]
# They tile the image, pad it by reflection, take a second input, or belong to text and documents.
REFUSED = {
    "Donut", "Eomt", "Gemma3", "ImageGPT", "Perceiver", "PPDocLayoutV2", "PPDocLayoutV3", "PPDocLayoutV4",
    "PPLCNet", "PPOCRV5ServerDet", "PromptDepthAnything", "Siglip2", "ZoeDepth",
}  # fmt: skip
TASKS = (
    "IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "SEMANTIC_SEGMENTATION", "UNIVERSAL_SEGMENTATION",
    "DEPTH_ESTIMATION", "IMAGE_TO_IMAGE",
)  # fmt: skip


def settings_in(folder, **metadata):
    return read_image_settings(folder / "model.onnx", [folder], EmbeddedMetadata(**metadata), ImageSettings())


def assert_same(settings, image, expected, size=(DYNAMIC, DYNAMIC), max_levels=1):
    """Libraries round differently between the two passes of a resize."""
    actual = to_tensor(image, ImageInput("x", "float32", 1, 3, size, channels_last=False), settings)[0]
    assert actual.shape == np.shape(expected)
    levels = np.abs(actual - np.asarray(expected)) * np.reshape(settings.std, (-1, 1, 1)) / settings.scale
    assert levels.max() <= max_levels + 0.01
    assert levels.mean() <= 0.3


@pytest.mark.parametrize(("name", "keys"), [*((name, {}) for name in PROCESSORS), *VARIANTS], ids=str)
def test_a_preprocessor_config_gives_transformers_tensor(tmp_path, name, keys):
    """Both with the keys alone, and as transformers saves them."""
    config = {"image_processor_type": f"{name}ImageProcessor", **keys}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    processor = getattr(transformers, config["image_processor_type"]).from_pretrained(tmp_path)
    processor.save_pretrained(tmp_path / "saved")
    for image in IMAGES:
        more = {"task_inputs": ["semantic"]} if name == "OneFormer" else {}
        expected = processor(image, return_tensors="pt", **more)["pixel_values"][0]
        for folder in (tmp_path, tmp_path / "saved"):
            assert_same(settings_in(folder), image, expected, max_levels=2)


def test_every_processor_for_classifiers_and_dense_prediction_is_supported_or_refused(tmp_path):
    types = {kind for task in TASKS for kind in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")}
    known = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    names = {
        name.removesuffix("Pil").removesuffix("ImageProcessor")
        for kind in types
        for name in known.get(kind, {}).values()
        if name
    }
    assert names - PROCESSORS.keys() - {"TimmWrapper"} == REFUSED
    for name in REFUSED:
        config = {"image_processor_type": f"{name}ImageProcessor"}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
        assert f"'{name}ImageProcessor' is not supported" in settings_in(tmp_path)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border", None])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"input_size": [3, 224, 224], "crop_pct": 0.95, "interpolation": "bilinear", "mean": [0.1, 0.5, 0.7]},
        {"input_size": [3, 160, 255], "crop_pct": 0.9},
        {"input_size": [3, 256, 256], "crop_pct": 1.15},
    ],
    ids=str,
)
def test_a_pretrained_cfg_gives_timms_tensor(tmp_path, crop_mode, keys):
    config = {"crop_mode": crop_mode, **keys}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    for image in IMAGES:
        assert_same(settings_in(tmp_path), image, transform(image))


@pytest.mark.parametrize("size", [(640, 640), (192, 320)])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_ultralytics_metadata_gives_its_letterbox(tmp_path, size, is_dynamic):
    settings = settings_in(tmp_path, yolo=YoloMetadata("detect", {}, 32, size))
    for image in [*IMAGES, CAT.resize((3001, 2000))]:
        expected = LetterBox(size, auto=is_dynamic)(image=np.asarray(image)).transpose(2, 0, 1) / 255
        assert_same(settings, image, expected, (DYNAMIC, DYNAMIC) if is_dynamic else size)


@pytest.mark.parametrize("size", [(224, 224), (160, 96)])
def test_an_ultralytics_classifier_gets_its_crop(tmp_path, size):
    for image in IMAGES:
        settings = settings_in(tmp_path, yolo=YoloMetadata("classify", {}, 1, size))
        assert_same(settings, image, classify_transforms(size)(image), size)


def test_an_alphabet_gives_paddleocrs_line(tmp_path):
    recogniser = RapidOCR().text_rec
    for image in [*IMAGES, CAT.resize((700, 61))]:
        expected = recogniser.resize_norm_img(
            np.asarray(image)[..., ::-1], max(320 / 48, image.width / image.height)
        )
        assert_same(settings_in(tmp_path, alphabet=("a",)), image, expected)
