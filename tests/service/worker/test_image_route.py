import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from tests import photos
from tests.onnx_models import reference
from tests.servers import error_of, outputs_of, serving
from tests.service.conftest import MODELS
from tests.service.tasks.test_images import encoded

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
PNG = encoded(Image.fromarray(PIXELS))
SCORES = softmax(reference(MODELS["net"], {"x": PIXELS.transpose(2, 0, 1)[None] / np.float32(255)})["y"][0])
IMAGE = "/v2/models/net/image"


@pytest.mark.parametrize("model", ["net", "soft", "fixed"])
def test_scores_are_probabilities_whether_or_not_the_model_ends_in_softmax(server, model):
    answer = server.http.post(f"/v2/models/{model}/image", content=PNG).json()
    best = np.argsort(-SCORES)[:5]
    assert answer == {
        "model_name": model,
        "predictions": [
            {
                "index": i,
                "label": f"class {i}" if model == "net" else None,
                "score": pytest.approx(SCORES[i], 1e-4),
            }
            for i in best
        ],
    }


@pytest.mark.parametrize(("top", "count"), [(1, 1), (1000, 10)])
def test_top_says_how_many(server, top, count):
    assert len(server.http.post(f"{IMAGE}?top={top}", content=PNG).json()["predictions"]) == count


def test_a_10_mb_photo_gives_the_same_answer_raw_or_in_a_form(server):
    noise = np.random.default_rng(0).integers(0, 256, (2000, 2700, 3), np.uint8)
    photo = encoded(Image.fromarray(noise), "JPEG", quality=100)
    assert len(photo) > 10**7
    raw = server.http.post(IMAGE, content=photo)
    form = server.http.post(IMAGE, data={"note": "hi"}, files={"any name": ("p.jpg", photo)})
    assert raw.status_code == 200
    assert raw.json() == form.json()


def test_another_kind_of_model_answers_as_infer_does(server):
    y = outputs_of(
        server.http.post("/v2/models/pixels/image", content=encoded(Image.new("RGB", (9, 9), "red")))
    )["y"]
    assert y.shape == (1, 3, 4, 4)
    assert y.mean((0, 2, 3)) == pytest.approx([1, 0, 0])


@pytest.mark.parametrize(
    ("request_fields", "says"),
    [
        ({"content": b"photo.jpg"}, "--data-binary @photo.jpg"),
        ({"content": PNG[:200]}, "cut off"),
        ({"files": {"file": (None, "photo.jpg")}}, "no file"),
        ({"files": {"a": PNG, "b": PNG}}, "one file"),
        ({"content": b"junk", "headers": {"Content-Type": "multipart/form-data; boundary=x"}}, "one file"),
    ],
)
def test_a_bad_upload_is_that_callers_error_alone(server, request_fields, says):
    assert says in error_of(server.http.post(IMAGE, **request_fields), 400)
    assert server.http.post(IMAGE, content=PNG).status_code == 200


@pytest.mark.hub
def test_with_no_arguments_a_pretrained_resnet_names_a_cat():
    with serving("--device", "cpu") as server:
        url = f"{server.url}/v2/models/resnet-50/predict"
        assert f"curl --data-binary @photo.jpg {url}" in server.log
        best = server.http.post(url, content=photos.CAT.read_bytes()).json()["results"][0]["predictions"][0]
    assert best["index"] in photos.CAT_CLASSES
    assert "cat" in best["label"]


def test_a_query_that_only_fastapi_reads_gets_the_same_answer(server):
    plain, other = (server.http.post(f"{IMAGE}?{query}", content=PNG) for query in ("top=2", "a=b&top=%32"))
    assert (other.status_code, other.json()) == (200, plain.json())
