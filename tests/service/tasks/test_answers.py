"""The steps from outputs to results, against plain references."""

import numpy as np
import pytest
from scipy.ndimage import zoom

from gpu.errors import InputError
from gpu.graph.onnx_file import Signature, TensorSpec
from service.config.image import ImageSettings
from service.config.settings import Settings
from service.models.description import ModelDescription
from service.models.metadata import EmbeddedMetadata
from service.models.ultralytics import YoloMetadata
from service.protocol.errors import RequestError
from service.tasks.answers import task_of
from service.tasks.detection.nms import suppress_overlaps
from service.tasks.geometry import fit
from service.tasks.task import Query
from tests.library_answers import overlap, pixels_of

SIGNATURE = Signature((TensorSpec("x", "float32", (1, 3, 32, 32)),), ())


def result_of(outputs, task="auto", size=(64, 64), image=None, labels=(), **metadata):
    outputs, image = {name: np.asarray(y) for name, y in outputs.items()}, ImageSettings(**image or {})
    specs = {name: TensorSpec(name, y.dtype.name, y.shape) for name, y in outputs.items()}
    labelled = {name: dict(enumerate(labels)) for name in outputs}
    model = ModelDescription(SIGNATURE, specs, labelled, False, task, EmbeddedMetadata(**metadata), image)
    return task_of(model).result(outputs, fit(size, (32, 32), image), Query(Settings()))


@pytest.mark.parametrize(("count", "top"), [(0, 5), (40, 300), (500, 300), (500, 150)])
def test_nms_keeps_what_one_box_at_a_time_would(count, top):
    random, kept = np.random.default_rng(0), []
    corners, classes = random.uniform(0, 60, (count, 2)), random.integers(0, 3, count)
    boxes = np.hstack([corners, corners + random.uniform(10, 30, (count, 2))])
    for index, box in enumerate(boxes):
        if all(classes[other] != classes[index] or overlap(box, boxes[other]) <= 0.45 for other in kept):
            kept.append(index)
    assert suppress_overlaps(boxes, classes, 0.45, top).tolist() == kept[:top]


@pytest.mark.parametrize(("classes", "size"), [(7, (101, 53)), (300, (40, 30)), (3, (5, 9))])
def test_a_mask_is_the_argmax_of_the_resized_scores(classes, size):
    scores = np.random.default_rng(0).standard_normal((1, classes, 8, 12), np.float32)
    resized = zoom(scores[0], (1, size[1] / 8, size[0] / 12), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_array_equal(
        pixels_of(result_of({"y": scores}, "segment", size)["mask"]), resized.argmax(0)
    )


@pytest.mark.parametrize(
    "output",
    [lambda m: m.astype(np.int64)[None], lambda m: (m - 0.5)[None, None]],
    ids=["classes", "one score"],
)
@pytest.mark.parametrize(("image", "edge"), [({"resize": "contain"}, 16), ({"keep_aspect": True}, 24)])
def test_a_mask_is_in_place_after_padding_or_a_crop(output, image, edge):
    right = np.broadcast_to(np.arange(32) >= 8, (32, 32))
    mask = pixels_of(result_of({"y": output(right)}, "segment", (64, 32), image)["mask"])
    np.testing.assert_array_equal(mask, np.broadcast_to(np.arange(64) >= edge, (32, 64)))


@pytest.mark.parametrize(
    ("image", "values"),
    [
        ({"mean": 0.5, "std": 0.5}, [1, -0.6, -2]),
        ({"scale": 1, "channel_order": "bgr"}, [0, 51, 300]),
        ({"mean": 0.5, "output_range": (0, 10)}, [10, 2, 0]),
    ],
)
def test_an_output_image_is_denormalised_like_its_input_or_by_its_range(image, values):
    planes = np.float32(values).reshape(1, 3, 1, 1).repeat(2, 2)
    assert pixels_of(result_of({"y": planes}, image=image)["image"])[0, 0].tolist() == [255, 51, 0]


def test_torchvisions_outputs_have_no_batch_axis_and_masks_of_probabilities():
    masks = np.zeros((2, 1, 32, 32), np.float32)
    masks[1, 0, :16] = 1
    outputs = {
        "boxes": [[0.0, 0, 4, 4], [1, 2, 30, 40]],
        "labels": [1, 2],
        "scores": [0.1, 0.5],
        "masks": masks,
    }
    [found] = result_of(outputs)["detections"]
    assert (found["index"], found["box"].tolist()) == (2, [2, 4, 60, 64])
    assert pixels_of(found["mask"]).mean(1).tolist() == [1] * 32 + [0] * 32


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "output",
    [
        [[0, 4, 6, 12, 10, 1, 0.5], [1, 0, 0, 9, 9, 0, 0.9]],
        [[[4, 6, 12, 10, 0.5, 1]]],
        [[[8, 8, 8, 4, 1, 0.1, 0.5]] * 9],
        [np.transpose([[8, 8, 8, 4, 0.1, 0.5]] * 9)],
    ],
    ids=["v7 with NMS", "NMS inside", "v5", "v8"],
)
def test_with_no_metadata_a_yolos_shape_tells_its_layout(output, dtype):
    [found] = result_of({"y": np.array(output, dtype)}, "detect")["detections"]
    assert (found["index"], found["score"], found["box"].tolist()) == (1, 0.5, [8, 12, 24, 20])


@pytest.mark.parametrize("labels", ["ab", ["-", "a", "b"], ["a", "b", "<blank>"]])
def test_the_blank_is_first_unless_a_label_names_it_and_time_may_come_first(labels):
    steps = [0, 2, 0, 1] if labels[-1] == "<blank>" else [1, 0, 1, 2]
    assert result_of({"y": 9 * np.eye(3)[steps][:, None]}, "text", labels=labels)["text"] == "aab"


def test_tokens_give_their_first_as_the_embedding():
    assert result_of({"last_hidden_state": [[[1.0, 2], [3, 4]]]})["embedding"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("task", "shape"),
    [
        ("classify", (1, 3)),
        ("detect", (1, 6, 20)),
        ("segment", (1, 2, 4, 4)),
        ("image", (1, 3, 4, 4)),
        ("embed", (1, 3)),
        ("text", (1, 5, 3)),
    ],
)
def test_nan_is_an_error_and_never_an_empty_answer(task, shape):
    with pytest.raises(RequestError, match="NaN"):
        result_of({"y": np.full(shape, np.nan, np.float32)}, task, labels="ab")


def test_oriented_boxes_are_refused():
    with pytest.raises(InputError, match="oriented boxes are not supported"):
        result_of({"y": np.zeros((1, 6, 20))}, yolo=YoloMetadata("obb", {0: "ship"}, 32, (32, 32)))
