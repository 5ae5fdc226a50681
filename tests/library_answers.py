"""Compares the predict route with answers that a model's own library gave.

A case is a folder with a model and its side files, photo.jpg, and expected.json: a query and a result.
tests/libraries makes the cases, and leaves them in FOLDER for a machine with a GPU.
"""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

FOLDER = Path(__file__).parents[1] / "build" / "library-cases"
MIN_OVERLAP, MIN_AGREEMENT = 0.95, 0.99
# A detection whose score is this near the threshold may be on either side of it.
SCORE_TOLERANCE = 0.03


def pixels_of(text):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]))


def overlap(a, b):
    common = np.prod(np.maximum(0, np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])))
    union = sum(np.prod(np.subtract(box[2:], box[:2])) for box in (a, b)) - common
    return common / union if union else float(np.allclose(a, b, atol=1))


def assert_agrees(server, name, folder):
    """Returns how closely they agree, in words."""
    case = json.loads((folder / "expected.json").read_text())
    answer = server.http.post(
        f"/v2/models/{name}/predict",
        params=case["query"],
        content=(folder / "photo.jpg").read_bytes(),
        timeout=600,
    )
    assert answer.status_code == 200, answer.text
    [actual], expected = answer.json()["results"], case["result"]
    [key] = expected.keys() & _COMPARISONS.keys()
    return _COMPARISONS[key](actual, expected, case["query"])


def _detections(actual, expected, query):
    actual, expected, overlaps, agreements = actual["detections"], expected["detections"], [], []
    for wanted, others in ((expected, actual), (actual, expected)):
        clear = [each for each in wanted if each["score"] > query["confidence"] + SCORE_TOLERANCE]
        assert clear
        for each in clear:
            alike = [other for other in others if other["label"] == each["label"]]
            near = [other for other in alike if abs(other["score"] - each["score"]) <= SCORE_TOLERANCE]
            match = max(near, key=lambda other: overlap(each["box"], other["box"]))
            overlaps.append(overlap(each["box"], match["box"]))
            assert match.keys() >= each.keys() - {"index"}
            if "mask" in each:
                agreements.append((pixels_of(each["mask"]) == pixels_of(match["mask"])).mean())
            if "keypoints" in each:
                # A keypoint may move as far as MIN_OVERLAP lets each of the box's sides.
                side = max(np.subtract(each["box"][2:], each["box"][:2]))
                slack = max(1, (1 - MIN_OVERLAP) / 2 * side)
                np.testing.assert_allclose(match["keypoints"], each["keypoints"], atol=slack)
    assert min(overlaps) >= MIN_OVERLAP
    assert min(agreements, default=1) >= MIN_AGREEMENT
    masks = f", masks agree on {min(agreements):.2%}" if agreements else ""
    return f"{len(expected)} boxes, least overlap {min(overlaps):.4f}{masks}"


def _predictions(actual, expected, _):
    found, wanted = (
        [(each["label"], each["score"]) for each in r["predictions"]] for r in (actual, expected)
    )
    assert found[0][0] == wanted[0][0]
    error = max(abs(a[1] - b[1]) for a, b in zip(found, wanted, strict=True))
    assert error <= SCORE_TOLERANCE
    return f"the same class, scores within {error:.4f}"


def _mask(actual, expected, _):
    wanted = pixels_of(expected["mask"])
    assert np.bincount(wanted.ravel()).max() < 0.9 * wanted.size, "a plain mask would show nothing"
    agreement = (pixels_of(actual["mask"]) == wanted).mean()
    assert agreement >= MIN_AGREEMENT
    return f"masks agree on {agreement:.2%}"


def _image(actual, expected, _):
    wanted = pixels_of(expected["image"])
    assert wanted.std() > 10, "a plain image would show nothing"
    error = np.abs(pixels_of(actual["image"]).astype(int) - wanted).max()
    assert error <= 1
    return f"pixels within {error} of 255"


def _embedding(actual, expected, _):
    a, b = np.array(actual["embedding"]), np.array(expected["embedding"])
    error = np.linalg.norm(a - b) / np.linalg.norm(b)
    assert error <= 0.03
    return f"relative error {error:.4f}"


def _text(actual, expected, _):
    assert len(expected["text"]) > 10
    assert (actual["text"], actual["score"]) == (expected["text"], pytest.approx(expected["score"], abs=0.01))
    return f"the same text, score within {abs(actual['score'] - expected['score']):.4f}"


_COMPARISONS = {
    "detections": _detections, "predictions": _predictions, "mask": _mask, "image": _image,
    "embedding": _embedding, "text": _text,
}  # fmt: skip
