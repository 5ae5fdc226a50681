"""The HTTP routes and the keys of their JSON answers."""

import tempfile
from pathlib import Path

import numpy as np
import orjson
import pytest

from tests.compatibility.released import ROOT, facts, key_paths, missing
from tests.servers import infer_body

REQUEST = infer_body({"x": np.zeros((1, 3, 16, 16), np.float32)}, id="a1")
PHOTO = (ROOT / "docs/photo.jpg").read_bytes()


@pytest.fixture(scope="module")
def answers(server):
    """Each route's answer to a valid request. They are sent in the order of the sample file."""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as region:
        region.truncate(64)
        bodies = {
            "infer": orjson.dumps(REQUEST),
            "image": PHOTO,
            "register": orjson.dumps({"key": f"/{Path(region.name).name}", "offset": 0, "byte_size": 64}),
        }
        found = {}
        for route in facts("routes.txt"):
            method, template = route.split()
            model = "spare" if "/repository/" in template else "resnet"
            path = template.format(model=model, version=1, region="r")
            body = bodies.get(path.rpartition("/")[2])
            found[route] = server.http.request(method, path, content=body)
    return found


def test_every_route_answers_a_valid_request(answers):
    assert {route: answer.text for route, answer in answers.items() if answer.status_code != 200} == {}


def test_every_json_answer_keeps_its_keys(answers):
    observed = [
        f"{route}: {path}"
        for route, answer in answers.items()
        # test_plan.py has the plan's keys, and OpenAPI's are not ours.
        if answer.headers["content-type"] == "application/json" and not route.endswith(("/plan", ".json"))
        for path in key_paths(answer.json())
    ]
    assert missing("answers.txt", observed) == []


def test_the_image_route_takes_top_and_a_form(server):
    answer = server.http.post("/v2/models/resnet/image?top=2", files={"file": PHOTO})
    assert len(answer.json()["predictions"]) == 2


def test_an_image_for_another_kind_of_model_is_answered_as_infer_is(server):
    answer = server.http.post("/v2/models/segmenter/image", content=PHOTO)
    assert {"model_name", "model_version", "outputs[].data"} <= set(key_paths(answer.json()))


def test_the_plan_route_takes_a_device(server):
    assert server.status("/v2/models/resnet/plan?device=cpu") == 200
    assert server.status("/v2/models/resnet/plan?device=cuda:7") in (400, 404)


def test_the_server_names_its_extensions(answers):
    assert missing("extensions.txt", answers["GET /v2"].json()["extensions"]) == []


def test_an_error_has_its_key_and_the_request_id(server):
    answer = server.http.get("/v2/models/absent", headers={"X-Request-Id": "a1"})
    assert (answer.status_code, answer.headers["X-Request-Id"]) == (404, "a1")
    assert "error" in answer.json()
