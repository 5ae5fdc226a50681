import json
import os

import numpy as np
import pytest
from PIL import Image

from tests.servers import convserve
from tests.service.tasks.test_images import encoded
from tests.task_models import DETECTORS, OTHERS, TEXT, scene, write_models

BOXES = [(10 * index, 40, 10 * index + 80, 120) for index in range(20)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    write_models(folder := tmp_path_factory.mktemp("models"), DETECTORS | OTHERS)
    return folder


def predict(*arguments):
    result = convserve("predict", *arguments, "--device", "cpu")
    return result, [json.loads(line) for line in result.stdout.splitlines()]


def read(path):
    with Image.open(path) as image:
        return np.asarray(image)


def test_a_folders_images_are_scored_in_order_and_its_other_files_skipped(models, tmp_path):
    (tmp_path / "more").mkdir()
    names = [f"{index:02}.PNG" for index in range(18)] + ["more/no suffix", os.fsdecode(b"more/\xff\x1b.png")]
    for name, box in zip(names, BOXES, strict=True):
        (tmp_path / name).write_bytes(encoded(scene(box=box)))
    for name in ("notes.txt", "._00.PNG"):
        (tmp_path / name).write_text("no image")
    result, lines = predict(models / "v8", tmp_path, "--confidence", "0.7")
    assert result.returncode == 0, result.stderr
    assert [line["file"] for line in lines] == [str(tmp_path / name) for name in names]
    assert list(lines[0]) == ["file", "width", "height", "detections"]
    np.testing.assert_allclose(
        [[each["box"] for each in line["detections"]] for line in lines], np.array(BOXES)[:, None], atol=0.1
    )


def test_a_file_that_cannot_be_read_is_reported_and_skipped_and_sets_the_status(models, tmp_path):
    files = {"a.png": (whole := encoded(scene())), "b.png": whole[:200], "c.jpg": b"", "d.png": whole}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    result, lines = predict(models / "reader", tmp_path, tmp_path / "absent.jpg")
    assert result.returncode == 1
    assert [(line["file"], line["text"]) for line in lines] == [
        (str(tmp_path / name), TEXT) for name in ("a.png", "d.png")
    ]
    for report in ("b.png: the image is damaged", "c.jpg: ", "absent.jpg: cannot read it", "2 of 5 images"):
        assert report in result.stderr


def test_draw_writes_boxes_and_masks_and_overwrites_no_input(models, tmp_path):
    for name in ("a.png", "a.bmp"):
        scene().save(tmp_path / name)
    result, _ = predict(models / "instances", tmp_path / "a.png", tmp_path / "a.bmp", "--draw", tmp_path)
    assert result.returncode == 0, result.stderr
    np.testing.assert_array_equal(read(tmp_path / "a.png"), scene())
    for name in ("a-2.png", "a-3.png"):
        is_changed = (read(tmp_path / name) != np.asarray(scene())).any(2)
        assert is_changed[45:120, 85:235].all()
        assert not is_changed[125:].any()


@pytest.mark.parametrize(
    ("model", "shape"),
    [("segmenter", (160, 320, 3)), ("upscaler", (320, 640, 3)), ("classes", (160, 320, 3))],
)
def test_draw_writes_the_other_tasks_results(models, tmp_path, model, shape):
    scene().save(tmp_path / "a.png")
    result, _ = predict(models / model, tmp_path, "--draw", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    pixels = read(tmp_path / "out/a.png")
    assert pixels.shape == shape
    assert not np.array_equal(pixels, scene())


@pytest.mark.parametrize(
    ("model", "flags", "says"),
    [("bare", [], "--task"), ("classes", ["--iou", "0.5"], "takes no --iou"), ("absent", [], "there is no")],
)
def test_what_fails_for_every_file_is_one_error(models, tmp_path, model, flags, says):
    scene().save(tmp_path / "a.png")
    result, lines = predict(models / model, tmp_path, *flags)
    assert (result.returncode, lines) == (1, [])
    assert says in result.stderr.partition("error: ")[2]


def test_a_folder_with_no_image_is_an_error(models, tmp_path):
    assert "there is no image in" in predict(models / "v8", tmp_path)[0].stderr


def test_loading_on_demand_is_no_flag_here_and_a_servers_config_file_still_works(models, tmp_path):
    scene().save(photo := tmp_path / "a.png")
    assert "No such option" in predict(models / "reader", photo, "--load-on-demand")[0].stderr
    (config := tmp_path / "config.toml").write_text('load_on_demand = true\nidle_unload = "1h"')
    result, lines = predict(models / "reader", photo, "--config", config)
    assert [line["text"] for line in lines] == [TEXT], result.stderr
