"""The predict route, on a CPU and on a GPU. On a GPU, JPEGs take its path and PNGs take Pillow's."""

import base64
import json
import re
import shlex
import subprocess

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, softmax

from tests.library_answers import pixels_of
from tests.servers import error_of, serving
from tests.service.tasks.test_images import encoded
from tests.task_models import DETECTORS, OTHERS, TEXT, reader, scene, write_models

BOX = [80, 40, 240, 120]
PNG, JPEG = encoded(scene()), encoded(scene(), "JPEG", quality=95, subsampling=0)
RED = encoded(Image.new("RGB", (30, 20), "red"))
FILES = pytest.mark.parametrize("file", [PNG, JPEG], ids=["PNG", "JPEG"])


def post(server, model, query="", **request):
    return server.http.post(f"/v2/models/{model}/predict{query}", **request)


def results(server, model, query="", **request):
    answer = post(server, model, query, **request)
    assert answer.status_code == 200, answer.text
    return answer.json()["results"]


def result(server, model, file, query=""):
    [only] = results(server, model, query, content=file)
    return only


def is_red(image):
    return np.asarray(image)[..., 0] > 128


def b64(data):
    return base64.b64encode(data).decode()


def gpu_images(server, model):
    return server.metric("pictures_total", model=model, decoder="gpu")


@FILES
@pytest.mark.parametrize("model", DETECTORS)
def test_each_layout_gives_the_rectangles_box_in_the_images_pixels(task_server, model, file):
    before, answer = gpu_images(task_server, model), post(task_server, model, content=file).json()
    assert gpu_images(task_server, model) - before == (task_server.device == "cuda" and file is JPEG)
    [found] = answer.pop("results")
    assert answer == {"model_name": model, "model_version": "1", "task": "detect"}
    assert (found["width"], found["height"]) == (320, 160)
    assert [(each["index"], each["label"], each["score"], each["box"]) for each in found["detections"]] == [
        (1, "brick", pytest.approx(0.9, 1e-3), pytest.approx(BOX, abs=0.1)),
        (2, "tile", pytest.approx(0.6, 1e-3), pytest.approx(BOX, abs=0.1)),
    ]


@pytest.mark.parametrize("model", ["v8", "detr"])
@pytest.mark.parametrize(
    ("orientation", "turn"), [(6, Image.Transpose.ROTATE_90), (3, Image.Transpose.ROTATE_180)]
)
def test_a_tall_jpeg_with_an_orientation_has_its_boxes_in_the_upright_image(
    task_server, model, orientation, turn
):
    (exif := Image.Exif())[0x0112] = orientation
    stored = scene(160, 320, box := (20, 200, 100, 280)).transpose(turn)
    found = result(task_server, model, encoded(stored, "JPEG", exif=exif, quality=95, subsampling=0))
    assert (found["width"], found["height"]) == (160, 320)
    assert found["detections"][0]["box"] == pytest.approx(box, abs=0.1)


@pytest.mark.parametrize(
    ("model", "query", "scores"),
    [
        ("v8", "?confidence=0.7", [0.9]),
        ("v8", "?confidence=0.05", [0.9, 0.6, 0.1]),
        ("v8", "?confidence=0.95", []),
        ("v8", "?iou=0.99", [0.9, 0.8, 0.6]),
        ("v8", "?top=1", [0.9]),
        ("instances", "?confidence=1", []),
        ("pose", "?confidence=1", []),
        ("rtdetr", "?confidence=0.005", [0.9, 0.6, 0.1, *[0.01] * 16]),
        ("rtdetr", "?confidence=0.005&iou=0.5", [0.9, 0.6, 0.1]),
    ],
)
def test_the_query_sets_the_thresholds_and_the_count(task_server, model, query, scores):
    found = result(task_server, model, PNG, query)["detections"]
    assert [each["score"] for each in found] == pytest.approx(scores, 1e-3)


def test_keypoints_are_in_the_images_pixels_and_keep_their_scores(task_server):
    best = result(task_server, "pose", PNG)["detections"][0]
    np.testing.assert_allclose(best["keypoints"], [[80, 40, 0.5], [240, 120, 0.25]], atol=0.01)


@FILES
def test_an_objects_mask_has_the_images_size(task_server, file):
    mask = pixels_of(result(task_server, "instances", file)["detections"][0]["mask"])
    assert (mask == is_red(scene())).mean() > 0.99


@FILES
def test_a_segmenter_gives_each_pixels_class(task_server, file):
    mask = pixels_of(result(task_server, "segmenter", file)["mask"])
    assert (mask == 1 + is_red(scene())).mean() > 0.99


def test_an_upscaler_gives_its_image_without_the_padding_as_base64_or_as_a_png(task_server):
    noise = np.random.default_rng(0).integers(0, 256, (13, 22, 3), np.uint8)
    found = result(task_server, "upscaler", file := encoded(Image.fromarray(noise)))
    assert (found["width"], found["height"]) == (22, 13)
    np.testing.assert_array_equal(pixels_of(found["image"]), noise.repeat(2, 0).repeat(2, 1))
    answer = post(task_server, "upscaler", content=file, headers={"Accept": "image/png"})
    assert (answer.headers["content-type"], b64(answer.content)) == ("image/png", found["image"])


@pytest.mark.parametrize("model", ["by-name", "by-config"])
def test_an_embedding_is_the_models_vector(task_server, model):
    assert result(task_server, model, RED) == {
        "width": 30,
        "height": 20,
        "embedding": pytest.approx([1, 0, 0], abs=1e-5),
    }


def test_text_loses_its_repeats_and_blanks(task_server):
    found = result(task_server, "reader", PNG)
    assert (found["text"], found["score"]) == (TEXT, pytest.approx(0.85, 1e-3))


@pytest.mark.parametrize("route", ["predict", "image"])
@pytest.mark.parametrize(
    ("model", "scores"),
    [
        ("classes", softmax([4, 0, 0])),
        ("unflattened", softmax([4, 0, 0])),
        ("tags", expit([4, 0, 0])),
        ("quantised", np.round(softmax([4, 0, 0]) * 256) / 256),
    ],
)
def test_a_classifiers_scores_are_probabilities_once(task_server, route, model, scores):
    answer = task_server.http.post(f"/v2/models/{model}/{route}", content=RED).json()
    predictions = answer.get("results", [answer])[0]["predictions"]
    assert [each["score"] for each in predictions] == pytest.approx(scores, 1e-4)


def test_labels_keep_their_numbers(task_server):
    predictions = result(task_server, "classes", RED, "?top=2")["predictions"]
    assert [(each["index"], each["label"]) for each in predictions] == [(0, None), (1, "green")]


@pytest.mark.parametrize("model", ["v8", "detr"])
@pytest.mark.parametrize("form", ["multipart", "base64", "data URIs"])
def test_several_images_are_answered_in_order_and_run_in_batches(task_server, model, form):
    boxes = [(20 * i, 40, 20 * i + 80, 120) for i in range(10)]
    files = [encoded(scene(box=box)) for box in boxes]
    request = {
        "multipart": {"files": [("file", file) for file in files]},
        "base64": {"content": json.dumps({"images": [base64.encodebytes(file).decode() for file in files]})},
        "data URIs": {"json": {"images": [f"data:image/png;base64,{b64(file)}" for file in files]}},
    }[form]
    before = task_server.metric("batch_size_count", model=model)
    found = [each["detections"][0]["box"] for each in results(task_server, model, **request)]
    np.testing.assert_allclose(found, boxes, atol=0.1)
    assert task_server.metric("batch_size_count", model=model) - before == 3


def test_images_of_several_sizes_and_formats_get_what_each_gets_alone(task_server):
    files = [
        encoded(scene(*size, (2, 2, 9, 9)), kind) for size in [(40, 24), (17, 30)] for kind in ("PNG", "JPEG")
    ] * 2
    for model in ("upscaler", "segmenter"):
        together = results(task_server, model, files=[("file", file) for file in files])
        assert together == [result(task_server, model, file) for file in files]


@pytest.mark.parametrize(
    ("model", "query", "request_fields", "status", "says"),
    [
        ("bare", "", {"content": PNG}, 400, "--task"),
        ("exotic", "", {"content": PNG}, 400, "'ZoeDepthImageProcessor' is not supported"),
        ("v8", "?conf=0.5", {"content": PNG}, 400, "no parameter 'conf'; it takes confidence, iou, top"),
        ("segmenter", "?top=1", {"content": PNG}, 400, "no parameter 'top'"),
        ("v8", "?confidence=nan", {"content": PNG}, 400, "confidence"),
        ("v8", "?iou=2", {"content": PNG}, 400, "iou"),
        ("v8", "", {"content": b""}, 400, "not an image"),
        ("v8", "", {"json": {"images": []}}, 400, "at least one image"),
        ("v8", "", {"json": [b64(PNG)]}, 400, '{"images"'),
        ("v8", "", {"content": b'{"images": ['}, 400, "not valid JSON"),
        ("v8", "", {"json": {"images": [b64(PNG)], "top": 1}}, 400, "in the query"),
        ("v8", "", {"files": {"file": PNG}, "data": {"top": "1"}}, 400, "in the query"),
        ("v8", "", {"json": {"images": ["http://127.0.0.1:9/a.png"]}}, 400, "fetches no URL"),
        ("v8", "", {"json": {"images": [b64(PNG), 7]}}, 400, "image 1 is not base64"),
        ("v8", "", {"json": {"images": [b64(PNG), "photo.jpg"]}}, 400, "image 1 is not base64"),
        ("v8", "", {"files": [("a", PNG), ("a", PNG), ("a", b"text")]}, 400, "image 2: "),
        ("v8", "", {"files": [("a", PNG), ("a", PNG[:200])]}, 400, "image 1: the image is damaged"),
        ("v8", "", {"files": [("a", RED)] * 21}, 413, "--max-request-images"),
        ("v8", "", {"json": {"images": [""] * 21}}, 413, "--max-request-images"),
        ("v8", "", {"content": PNG, "headers": {"Accept": "image/png"}}, 406, "accept JSON"),
        ("upscaler", "", {"files": [("a", RED)] * 2, "headers": {"Accept": "image/png"}}, 406, "one image"),
    ],
)
def test_a_bad_request_is_told_what_to_send(task_server, model, query, request_fields, status, says):
    assert says in error_of(post(task_server, model, query, **request_fields), status)


def test_a_model_whose_preprocessing_is_not_supported_still_takes_tensors(task_server):
    assert "not supported" in error_of(task_server.http.post("/v2/models/exotic/image", content=PNG), 400)
    assert task_server.infer("exotic", {"x": np.zeros((1, 3, 8, 8), np.float32)}).status_code == 200


def test_every_command_of_the_start_up_summary_works(task_server, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(JPEG)
    commands = re.findall(r"  try      (curl .*)", task_server.log)
    assert len(commands) == len(DETECTORS | OTHERS)
    for command in commands:
        words = [*shlex.split(command), "--fail", "--noproxy", "*"]
        subprocess.run(words, cwd=tmp_path, check=True, capture_output=True)
    assert pixels_of(b64((tmp_path / "mask.png").read_bytes())).shape == (160, 320)


def test_the_config_file_states_all_of_it_for_models_with_no_side_files(tmp_path):
    write_models(tmp_path, {"yolo": OTHERS["bare"], "ocr": (reader(), {}), "wrong": OTHERS["classes"]})
    (config := tmp_path / "config.toml").write_text("""
        [models.yolo]
        source = "yolo"
        task = "detect"
        labels = ["dog", "brick", "tile"]
        image = { resize = "contain", resize_rounding = "even", antialias = false, pad_value = 114 }
        [models.ocr]
        source = "ocr"
        task = "text"
        labels = ["x", "y", " "]
        [models.wrong]
        source = "wrong"
        task = "segment"
    """)
    with serving("--config", config, "--device", "cpu") as server:
        best = result(server, "yolo", PNG)["detections"][0]
        assert (best["label"], best["box"]) == ("brick", pytest.approx(BOX, abs=0.1))
        assert result(server, "ocr", PNG)["text"] == TEXT.replace("a", "x").replace("b", "y")
        assert "the task segment needs scores of" in error_of(post(server, "wrong", content=PNG), 400)


def test_masks_and_images_past_the_output_limit_are_refused_and_free_their_memory(tmp_path):
    folders = write_models(tmp_path, {"instances": DETECTORS["instances"], "upscaler": OTHERS["upscaler"]})
    noise = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)))
    with serving(*folders, "--device", "cpu", "--max-output-size", "1MiB", "--max-batch-size", "1") as server:
        large = encoded(scene(1000, 1000, (100, 100, 900, 900)))
        assert "give a lower top" in error_of(post(server, "instances", content=large), 413)
        assert len(result(server, "instances", large, "?top=1")["detections"]) == 1
        assert "send fewer images" in error_of(post(server, "upscaler", files=[("a", noise)] * 40), 413)
        assert len(results(server, "upscaler", files=[("a", noise)] * 5)) == 5
