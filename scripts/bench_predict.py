"""From JPEGs to boxes: the host's cost of each layout, and a detector's rate over HTTP and offline.

Usage: python -m scripts.bench_predict [FOLDER [FLAG ...]]. With no FOLDER it measures the host's cost alone.
The rates need PyTorch, to export the detector there, and a GPU. The flags go to the server.
"""

import json
import re
import sys
import tempfile
import timeit
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.special import logit

from gpu.graph.onnx_file import Signature, TensorSpec
from scripts.bench_load import Caller, run_load
from scripts.bench_models import path_of, print_table
from scripts.bench_serving import CONNECTIONS, FLAGS, SECONDS, jpegs
from service.config.image import ImageSettings
from service.config.settings import Settings
from service.models.description import ModelDescription
from service.models.metadata import EmbeddedMetadata
from service.models.ultralytics import YoloMetadata, yolo_settings
from service.tasks.answers import task_of
from service.tasks.geometry import fit
from service.tasks.images import decode
from service.tasks.preprocess import image_input, to_tensor
from service.tasks.task import Query
from tests.onnx_models import reference, save
from tests.servers import convserve, raw_post, serving
from tests.task_models import ULTRALYTICS, with_metadata

SIDE, CLASSES, OBJECTS, CANDIDATES, OFFLINE_FILES = 640, 80, 10, 100, 20_000
YOLO = YoloMetadata("detect", {index: f"class {index}" for index in range(CLASSES)}, 32, (SIDE, SIDE))
SIGNATURE = Signature((TensorSpec("x", "float32", (1, 3, SIDE, SIDE)),), ())
LETTERBOX = ImageSettings(**yolo_settings(YOLO))


def candidates(count, passing):
    """Boxes and class scores, of which so many pass the threshold, spread over the objects."""
    random = np.random.default_rng(0)
    boxes, scores = random.uniform(20, 300, (count, 4)), random.uniform(1e-4, 1e-2, (count, CLASSES))
    rows, objects = random.choice(count, passing, replace=False), np.arange(passing) % OBJECTS
    boxes[rows] = boxes[rows[objects]] + random.uniform(-1, 1, (passing, 4))
    scores[rows, objects] = random.uniform(0.6, 0.9, passing)
    return boxes, scores


def layouts():
    yolo, v8 = EmbeddedMetadata(yolo=YOLO), np.hstack(candidates(8400, CANDIDATES)).T
    yield "YOLOv8 and later", yolo, {"y": v8}, "float32"
    yield "YOLOv8 and later", yolo, {"y": v8}, "float16"
    boxes, scores = candidates(25200, CANDIDATES)
    yield "YOLOv5", yolo, {"y": np.hstack([boxes, scores.max(1, keepdims=True), scores])}, "float32"
    boxes, scores = candidates(300, OBJECTS)
    yield "NMS inside", yolo, {"y": np.column_stack([boxes, scores.max(1), scores.argmax(1)])}, "float32"
    queries = {"logits": logit(scores), "pred_boxes": boxes / SIDE}
    yield "RT-DETR", EmbeddedMetadata("RTDetrForObjectDetection"), queries, "float32"
    boxes, scores = candidates(100, OBJECTS)
    queries = {"logits": np.log(np.column_stack([scores, 1 - scores.max(1)])), "pred_boxes": boxes / SIDE}
    yield "DETR", EmbeddedMetadata("DetrForObjectDetection"), queries, "float32"


def host_costs():
    """Each run reads another copy of the outputs, so that the large ones are not in a core's own cache."""
    rows, geometry, query = [], fit((500, 375), (SIDE, SIDE), LETTERBOX), Query(Settings())
    for name, metadata, outputs, dtype in layouts():
        copies = [{key: np.array(y[None], dtype, order="C") for key, y in outputs.items()} for _ in range(32)]
        specs = {key: TensorSpec(key, dtype, y.shape) for key, y in copies[0].items()}
        labels = dict.fromkeys(specs, YOLO.names)
        task = task_of(ModelDescription(SIGNATURE, specs, labels, False, "detect", metadata, LETTERBOX))
        runs = [partial(task.result, each, geometry, query) for each in copies]
        seconds = np.median([timeit.timeit(run, number=1) for run in runs * 10])
        shape = "×".join(map(str, next(iter(outputs.values())).shape))
        rows.append((name, f"{shape} {dtype}", len(runs[0]()["detections"]), f"{1e3 * seconds:.2f}"))
    print_table("Thresholding and NMS for one image, on one core", ["layout", "output", "boxes", "ms"], rows)


def detector(folder):
    """The YOLO-style detector with Ultralytics' metadata. Its scores are shifted so that CANDIDATES anchors
    of an average photo pass the threshold."""
    model = onnx.load(path_of(folder, "detector"))
    x = np.concatenate([to_tensor(decode(file), image_input(SIGNATURE), LETTERBOX) for file in jpegs()])
    [y] = reference(model, {"x": x}).values()
    shift = logit(0.25) - logit(np.quantile(y[:, 4:].max(1), 1 - CANDIDATES / y.shape[2]))
    at, sigmoid = [(at, node) for at, node in enumerate(model.graph.node) if node.op_type == "Sigmoid"][-1]
    model.graph.initializer.append(numpy_helper.from_array(np.float32(shift), "shift"))
    model.graph.node.insert(at, helper.make_node("Add", [sigmoid.input[0], "shift"], ["shifted"]))
    model.graph.node[at + 1].input[0] = "shifted"
    metadata = ULTRALYTICS | {"imgsz": [SIDE, SIDE], "names": YOLO.names}
    return save(with_metadata(model, metadata), Path(folder, "yolo", "yolo.onnx"))


def rates(folder, *flags):
    path = detector(folder)
    requests = [raw_post("/v2/models/yolo/predict", file) for file in jpegs()]
    with serving(path, *FLAGS, *flags) as server:
        with closing(Caller(server.port)) as caller:
            counts = [len(json.loads(caller.call(each)[1])["results"][0]["detections"]) for each in requests]
        rows = [
            (count, *run_load(server.port, requests, count, SECONDS).cells) for count in (4, *CONNECTIONS)
        ]
        decoded = {sample.labels["decoder"]: sample.value for sample in server.samples("pictures_total")}
    print_table("JPEGs to boxes over HTTP", ["connections", "images a second", "p50, ms", "p99, ms"], rows)
    print(f"\nBoxes in each photo: {counts}. Decoded by: {decoded}")
    count = min(OFFLINE_FILES, int(SECONDS * float(rows[-1][1].replace(",", ""))))
    with tempfile.TemporaryDirectory() as images:
        for index in range(count):
            Path(images, f"{index:05}.jpg").write_bytes(jpegs()[index % len(jpegs())])
        (result := convserve("predict", path, images, *FLAGS, *flags)).check_returncode()
    seconds = float(re.search(r"images in ([\d.]+) s", result.stderr)[1])
    print(f"convserve predict: {count:,} files in {seconds} s after loading, {count / seconds:,.0f} a second")


if __name__ == "__main__":
    host_costs()
    if sys.argv[1:]:
        rates(*sys.argv[1:])
