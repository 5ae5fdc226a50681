import numpy as np
import pytest
from PIL import Image

from gpu.errors import UserError
from service.config.settings import load_settings
from service.engine.opened import open_model
from service.models.source import resolve_models
from tests.onnx_models import save, skip_network, two_way_network


def opened(tmp_path, model, config="", **flags):
    (tmp_path / "config.toml").write_text(config)
    settings = load_settings(flags, {}, tmp_path / "config.toml")
    [source] = resolve_models([str(save(model, tmp_path / "net.onnx"))], settings)
    return open_model(source)


@pytest.mark.parametrize("given", [["3x4x6", "1x3x2x2"], ["3 × 4 × 6; 3X2X2"], "3x4x6 3x2x2"])
def test_shapes_may_be_written_in_any_usual_way_and_without_the_batch(tmp_path, given):
    assert opened(tmp_path, skip_network(), shape=given).shapes == [((1, 3, 4, 6),), ((1, 3, 2, 2),)]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("4x6", r"\[-1, 3, -1, -1\], which 4x6 does not fit"),
        ("1x4x6", "does not fit"),
        ("3x5x4", "cannot take 1x3x5x4"),
        ("3,4,6", "one part for each of its inputs: x"),
        ("3x99999x99999", "has over"),
        ("3x0x4", "--shape cannot be"),
        ("3x-1x4", "lengths from 1 up"),
        ([[3, 4, 6]], "as text"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused_with_its_cause(tmp_path, given, cause):
    with pytest.raises(UserError, match=cause):
        opened(tmp_path, skip_network(), shape=given)


def test_the_image_size_is_the_shape_where_none_is_named(tmp_path):
    assert opened(tmp_path, skip_network(), "[models.net.image]\nsize = [4, 6]").probe.shapes == (
        (1, 3, 4, 6),
    )


def test_a_sample_may_be_an_image_an_array_or_named_arrays(tmp_path):
    Image.new("RGB", (6, 4), "white").save(tmp_path / "white.png")
    np.save(tmp_path / "ones.npy", np.ones((3, 4, 6), order="F"))
    for name in ("white.png", "ones.npy"):
        probe = opened(tmp_path, skip_network(), f"sample_input = '{name}'").probe
        np.testing.assert_array_equal(probe.inputs["x"], np.ones((1, 3, 4, 6), "float32"), strict=True)
        assert probe.is_users
    np.savez_compressed(tmp_path / "both.npz", b=np.ones((2, 8, 6, 6)), a=np.zeros((2, 3, 6, 6), int))
    probe = opened(tmp_path, two_way_network(), "[models.net]\nsample-input = 'both.npz'").probe
    assert [(name, array.max()) for name, array in probe.inputs.items()] == [("a", 0), ("b", 1)]


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("gone.npy", lambda path: None, "No such file"),
        ("text.npy", lambda path: path.write_text("1 2 3"), "not a file of plain arrays"),
        ("empty.npz", lambda path: path.write_text(""), "not a file of plain arrays"),
        ("pickled.npy", lambda path: np.save(path, np.array([{}])), "not a file of plain arrays"),
        ("text.csv", lambda path: path.write_text("1,2"), "neither .npy, .npz nor an image"),
        ("flat.npy", lambda path: np.save(path, np.ones(5)), "does not fit"),
        ("nan.npy", lambda path: np.save(path, np.full((3, 2, 2), np.nan)), "finite float32"),
        ("other.npz", lambda path: np.savez(path, a=1, b=2), r"lacks the inputs \['x'\]"),
    ],
)
def test_a_sample_that_cannot_be_used_is_refused_with_its_cause(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(UserError, match=cause):
        opened(tmp_path, skip_network(), sample_input=tmp_path / name)
