"""The environment variables and the config file's keys."""

import re

import pytest

from tests.compatibility.released import RELEASE, ROOT, facts

VARIABLES = dict(fact.split("=", 1) for fact in facts("variables.txt"))


@pytest.fixture
def settings_error(run, tmp_path):
    """Returns why the settings are refused, or None. Accepted ones get as far as looking for the model."""

    def settings_error(config_text, **variables):
        (config := tmp_path / "config.toml").write_text(config_text)
        result = run("bench", tmp_path / "absent.onnx", CONVSERVE_CONFIG=config, **variables)
        assert result.returncode == 1
        # A model is looked for only once every setting is valid; --load-model is checked at that point too.
        return None if re.search(r"absent\.onnx|'unlisted'", result.stderr) else result.stderr

    return settings_error


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_variable_overrides_its_config_key(settings_error, variable):
    key = variable.removeprefix("CONVSERVE_").lower()
    invalid = f"{key} = {{ invalid = true }}"
    assert key in settings_error(invalid)
    assert settings_error(invalid, **{variable: VARIABLES[variable]}) is None


@pytest.mark.parametrize("separator", ["_", "-"])
def test_a_config_file_may_set_every_key(settings_error, separator):
    text = (RELEASE / "every-key.toml").read_text()
    spelled = re.sub(r"^\w+(?= =)", lambda key: key[0].replace("_", separator), text, flags=re.MULTILINE)
    assert settings_error(spelled) is None


@pytest.mark.parametrize("table", ["", "[models.a]", "[models.a.image]"])
def test_an_unknown_key_is_refused_so_an_accepted_key_is_known(settings_error, table):
    assert "no_such_key" in settings_error(f"{table}\nno_such_key = 1")


def test_the_sample_config_file_takes_effect(server):
    resnet, parts = (server.http.get(f"/v2/models/{name}/config").json() for name in ("resnet", "parts"))
    assert (resnet["max_batch_size"], parts["max_batch_size"]) == (8, 32)
    assert parts["dynamic_batching"] == {"max_queue_delay_microseconds": 2000}
    assert server.http.get("/v2/models/parts/plan").json()["l2"]["mode"] == "on"
    answer = server.http.post("/v2/models/parts/image", content=(ROOT / "docs/photo.jpg").read_bytes())
    assert {each["label"] for each in answer.json()["predictions"]} == {"bolt", "nut", "washer"}
