import numpy as np
import pytest
from PIL import Image

from gpu.errors import InputError
from gpu.graph.onnx_file import Signature, TensorSpec
from service.config.image import ImageSettings
from service.protocol.errors import RequestError
from service.tasks.preprocess import image_input, to_tensor
from tests import photos

ORANGE = Image.new("RGB", (30, 10), (255, 102, 0))


def tensor(image, dims, dtype="float32", **settings):
    target = image_input(Signature((TensorSpec("x", dtype, dims),), ()))
    return to_tensor(image, target, ImageSettings(**settings))


def test_with_no_settings_an_image_is_stretched_and_scaled_to_one():
    x = tensor(ORANGE, (-1, 3, 4, 6))
    assert x.shape == (1, 3, 4, 6)
    assert x[0, :, 0, 0] == pytest.approx([1, 0.4, 0])


def test_a_crop_is_what_resizing_and_then_cropping_gives():
    with Image.open(photos.CAT) as cat:
        expected = np.asarray(cat.resize((384, 256), Image.Resampling.BICUBIC).crop((80, 16, 304, 240)))
        x = tensor(cat, (-1, 224, 224, 3), "uint8", keep_aspect=True, crop_fraction=0.875, resample="bicubic")
    assert np.abs(x[0].astype(int) - expected).max() <= 1


def test_channel_order_mean_and_std_apply_in_either_layout():
    settings = {"channel_order": "bgr", "scale": 1, "mean": (0, 2, 5), "std": (1, 10, 50)}
    assert tensor(ORANGE, (1, 3, 4, 4), **settings)[0, :, 0, 0].tolist() == [0, 10, 5]
    assert tensor(ORANGE, (1, 4, 4, 3), "float16", **settings)[0, 0, 0].tolist() == [0, 10, 5]


@pytest.mark.parametrize(
    ("dims", "settings", "shape"),
    [
        ((-1, 3, -1, -1), {}, (1, 3, 10, 30)),
        ((-1, 3, -1, -1), {"size": 8}, (1, 3, 8, 8)),
        ((-1, 1, 20, -1), {}, (1, 1, 20, 60)),
        ((2, 3, 5, 5), {"size": 8}, (2, 3, 5, 5)),
    ],
)
def test_the_size_is_the_models_then_the_settings_then_the_images(dims, settings, shape):
    assert tensor(ORANGE, dims, **settings).shape == shape


def test_a_long_thin_image_is_cropped_or_refused_without_growing():
    thin = Image.new("RGB", (500_000, 1))
    assert tensor(thin, (1, 3, 224, 224), keep_aspect=True).shape == (1, 3, 224, 224)
    with pytest.raises(RequestError, match="over the limit"):
        tensor(thin, (1, 3, 48, -1))


def test_a_model_that_takes_no_image_points_to_infer():
    with pytest.raises(InputError, match="/infer"):
        tensor(ORANGE, (-1, 80))
