import pytest

from tests.servers import error_of


@pytest.mark.parametrize(
    ("method", "path", "status", "says"),
    [
        ("GET", "/v2/models/absent", 404, "the models are ['net'"),
        ("POST", "/v2/models/absent/infer", 404, "no model 'absent'"),
        ("GET", "/v2/models/net/versions/2/ready", 404, "its version is 1"),
        ("GET", "/v2/models/net/plan?device=cuda:0", 404, "runs on cpu"),
        ("GET", "/v2/models/net/infer", 405, "Method Not Allowed"),
        ("GET", "/v1/predict", 404, "/docs"),
        ("POST", "/v2/models/net/image?top=many", 400, "top:"),
        ("POST", "/v2/models/net/image?top=0", 400, "top:"),
    ],
)
def test_every_error_has_one_shape(server, method, path, status, says):
    assert says in error_of(server.http.request(method, path), status)


def test_the_plan_of_a_model_on_the_cpu_says_why_nothing_is_pinned(server):
    plan = server.http.get("/v2/models/net/versions/1/plan?device=cpu").json()
    assert (plan["schema_version"], plan["device"], plan["precision"], plan["programs"]) == (
        1,
        "cpu",
        "fp32",
        [],
    )
    assert (plan["l2"]["mode"], plan["l2"]["active"], plan["l2"]["reason"]) == ("on", False, "no_gpu")


def test_the_openapi_document_describes_the_bodies_and_no_422(server):
    assert server.http.get("/docs").status_code == 200
    operation = server.http.get("/openapi.json").json()["paths"]["/v2/models/{model}/infer"]["post"]
    assert operation["requestBody"]["content"]["application/json"]["schema"]["required"] == ["inputs"]
    assert "422" not in operation["responses"]


@pytest.mark.parametrize("route", ["index", "models/net/load", "models/net/unload"])
def test_the_repository_routes_are_off_unless_enabled(server, route):
    assert "--model-control" in error_of(server.http.post(f"/v2/repository/{route}"), 403)
    assert "model_repository" not in server.http.get("/v2").json()["extensions"]
