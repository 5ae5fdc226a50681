"""A small model for each task and each detector's layout. They find a red rectangle, so the right answer is
where it was drawn."""

import json

import numpy as np
from onnx import TensorProto, helper
from PIL import Image, ImageDraw

from tests.onnx_models import Builder, save

SIDE = 64
NAMES = {0: "dog", 1: "brick", 2: "tile"}
# Each detector gives these candidates: the rectangle's box moved by so many pixels, a class, and a score.
CANDIDATES = [(0, 0, 0.1), (0.5, 1, 0.8), (0, 1, 0.9), (0, 2, 0.6), *[(0, 0, 0.01)] * 16]
SELECTED = [candidate for candidate in CANDIDATES if not candidate[0]]
ULTRALYTICS = {"author": "Ultralytics", "task": "detect", "stride": 32, "imgsz": [SIDE, SIDE], "names": NAMES}
TEXT = "ab  ba"


def scene(width=320, height=160, box=(80, 40, 240, 120)):
    """Blue, with a red rectangle."""
    image = Image.new("RGB", (width, height), "blue")
    ImageDraw.Draw(image).rectangle((box[0], box[1], box[2] - 1, box[3] - 1), "red")
    return image


def _redness(b, x):
    """Above 0 where the image is red."""
    return b.Conv(x, np.array([1.0, 0, -1]).reshape(1, 3, 1, 1), np.array([-0.05]))


def _red_box(b, x):
    """[N, 4]: the rectangle's corners in the input's pixels."""
    red, steps = (
        b.Cast(b.Greater(_redness(b, x), np.array(0.0)), to=TensorProto.FLOAT),
        np.arange(1.0, SIDE + 1),
    )
    lines = [b.ReduceMax(red, axes=[1, other], keepdims=0) for other in (2, 3)]
    starts = [b.Sub(np.array(float(SIDE)), b.ReduceMax(b.Mul(line, steps[::-1]), axes=[1])) for line in lines]
    box = b.Concat(*starts, *(b.ReduceMax(b.Mul(line, steps), axes=[1]) for line in lines), axis=1)
    # Rows of noise must differ, or the probe cannot tell that they are independent.
    return b.Add(box, b.Mul(b.ReduceMean(b.Flatten(x), axes=[1]), np.array(1e-3)))


def _of_box(b, box, make, name):
    """The output that `make` gives for a box's corners, of which it must be an affine function."""
    base = np.array(make(np.zeros(4)), float)
    slopes = np.stack([np.array(make(unit), float) - base for unit in np.eye(4)]).reshape(4, -1)
    return b.Reshape(b.Gemm(box, slopes, base.ravel()), np.array([-1, *base.shape]), name=name)


def _centred(box):
    return [*(box[:2] + box[2:]) / 2, *box[2:] - box[:2]]


def _scores(index, score):
    return score * np.eye(len(NAMES))[index]


def _logit(scores):
    return np.log(np.maximum(scores, 1e-6) / (1 - scores))


def _v8(box, extra=lambda box: ()):
    return np.transpose(
        [[*_centred(box + by), *_scores(i, score), *extra(box)] for by, i, score in CANDIDATES]
    )


def _v5(box):
    return [[*_centred(box + by), 0.95, *_scores(i, score / 0.95)] for by, i, score in CANDIDATES]


def detector(metadata=None, **outputs):
    b = Builder()
    box = _red_box(b, x := b.input("N", 3, SIDE, SIDE, name="images"))
    names = [_of_box(b, box, make, name) for name, make in outputs.items()]
    if (metadata or {}).get("task") == "segment":
        small = b.AveragePool(_redness(b, x), kernel_shape=[2, 2], strides=[2, 2])
        names.append(b.Concat(b.Neg(small), small, axis=1, name="output1"))
    return with_metadata(b.model(*names), metadata or {})


def with_metadata(model, metadata):
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    return model


def with_input(model, name, *dims):
    model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, dims))
    return model


def _detr(logits):
    return detector(logits=lambda _: [logits(_scores(i, score)) for _, i, score in SELECTED],
                    pred_boxes=lambda box: [_centred(box / SIDE)] * len(SELECTED))  # fmt: skip


def _config(architecture, **more):
    return {"config.json": {"architectures": [architecture], "id2label": NAMES, **more}}


def segmenter():
    """Class 2 where the image is red and 1 elsewhere, at half the input's size."""
    b = Builder()
    small = b.AveragePool(_redness(b, b.input("N", 3, "H", "W")), kernel_shape=[2, 2], strides=[2, 2])
    return b.model(
        b.Concat(
            b.Sub(b.Mul(small, np.array(0.0)), np.array(5.0)), b.Neg(small), small, axis=1, name="logits"
        )
    )


def upscaler():
    b = Builder()
    same = b.Conv(b.input("N", 3, "H", "W"), np.eye(3).reshape(3, 3, 1, 1))
    return b.model(b.Resize(same, "", np.array([1.0, 1, 2, 2]), mode="nearest", name="y"))


def mean_colour(name, flat=True, gain=1.0, then=lambda b, x: x):
    """The image's mean red, green and blue."""
    b = Builder()
    x = b.GlobalAveragePool(b.Conv(b.input("N", 3, 8, 8), gain * np.eye(3).reshape(3, 3, 1, 1)))
    return b.model(b.Identity(then(b, b.Flatten(x) if flat else x), name=name))


def _quantised_softmax(b, x):
    scale, zero = np.array(1 / 256), np.array(0, np.uint8)
    return b.DequantizeLinear(b.QuantizeLinear(b.Softmax(x), scale, zero), scale, zero)


def reader():
    """Spells TEXT, with repeats and blanks, in the alphabet "ab"."""
    b, steps = Builder(), [1, 1, 0, 2, 3, 0, 3, 3, 2, 0, 0, 1]
    x = b.Flatten(b.GlobalAveragePool(b.Conv(b.input("N", 3, 48, "W"), np.full((1, 3, 1, 1), 1e-3))))
    logits = b.Add(b.Unsqueeze(x, np.array([2])), np.log(np.eye(4)[steps] * 0.8 + 0.05))
    return b.model(b.Identity(logits, name="y"))


def _selected(box):
    return [[*box, score, i] for _, i, score in SELECTED]


_STRETCHED = {"preprocessor_config.json": {"size": {"height": SIDE, "width": SIDE}}}
DETECTORS = {
    "v8": (detector(ULTRALYTICS, output0=_v8), {}),
    "v5": (
        detector({"stride": 32, "names": NAMES}, output0=_v5),
        {},
    ),
    "nms-inside": (detector(ULTRALYTICS | {"args": {"nms": True}}, output0=_selected), {}),
    "v10": (detector(ULTRALYTICS, output0=_selected), {}),
    "pose": (
        detector(
            ULTRALYTICS | {"task": "pose", "kpt_shape": [2, 3]},
            output0=lambda box: _v8(box, lambda box: [*box[:2], 0.5, *box[2:], 0.25]),
        ),
        {},
    ),
    "instances": (
        detector(ULTRALYTICS | {"task": "segment"}, output0=lambda box: _v8(box, lambda _: [0, 1])),
        {},
    ),
    "rtdetr-ultralytics": (
        detector(
            ULTRALYTICS | {"description": "Ultralytics rtdetr-l model"},
            output0=lambda box: _v8(box / SIDE).T[[0, 2, 3]],
        ),
        {},
    ),
    "detr": (
        with_input(_detr(lambda s: np.log(np.append(s, 1 - s.sum()) + 1e-9)), "pixel_mask", "N", 16, 16),
        _config("DetrForObjectDetection") | _STRETCHED,
    ),
    "rtdetr": (_detr(_logit), _config("RTDetrForObjectDetection") | _STRETCHED),
    "named": (
        with_input(
            detector(
                boxes=lambda box: [box] * len(SELECTED),
                labels=lambda _: [i for _, i, _ in SELECTED],
                scores=lambda _: [score for *_, score in SELECTED],
            ),
            "orig_target_sizes",
            "N",
            2,
        ),
        {"config.json": {"id2label": NAMES}},
    ),
}
OTHERS = {
    "classes": (mean_colour("y", gain=4), {"config.json": {"id2label": {1: "green", 2: "blue"}}}),
    "unflattened": (mean_colour("y", flat=False, gain=4), {}),
    "tags": (mean_colour("y", gain=4), {"config.json": {"problem_type": "multi_label_classification"}}),
    "quantised": (mean_colour("y", gain=4, then=_quantised_softmax), {}),
    "segmenter": (segmenter(), _config("SegformerForSemanticSegmentation") | _STRETCHED),
    "upscaler": (upscaler(), {"preprocessor_config.json": {"image_processor_type": "Swin2SRImageProcessor"}}),
    "by-name": (mean_colour("image_embeds"), {}),
    "by-config": (mean_colour("y", flat=False), _config("ResNetModel")),
    "reader": (with_metadata(reader(), {"character": "a\nb\n"}), {}),
    "bare": (detector(output0=_v8), {}),
    "exotic": (
        mean_colour("y"),
        {"preprocessor_config.json": {"image_processor_type": "ZoeDepthImageProcessor"}},
    ),
}


def write_models(folder, models):
    """Saves each model with its side files, and returns their folders."""
    for name, (model, files) in models.items():
        save(model, folder / name / "model.onnx")
        for file_name, document in files.items():
            (folder / name / file_name).write_text(json.dumps(document))
    return [folder / name for name in models]
