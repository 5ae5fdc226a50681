from pathlib import Path

import pytest

from gpu.errors import UserError
from service.config.settings import load_settings
from service.config.units import parse_duration, parse_size

SAMPLE = Path(__file__).parents[2] / "samples" / "config-v1.toml"


def test_a_version_1_config_file_opens_whole():
    settings = load_settings({}, {}, SAMPLE)
    assert (settings.port, settings.l2_pinning, settings.l2_budget) == (9000, "on", 24 << 20)
    assert settings.cache_dir == SAMPLE.parent / "cache"
    resnet, parts = settings.for_model("resnet"), settings.for_model("parts")
    assert (resnet.source, resnet.precision, resnet.max_batch_size) == ("hf:microsoft/resnet-50", "fp16", 8)
    assert (parts.precision, parts.max_batch_size, parts.max_batch_delay) == ("tf32", 32, 0.002)
    assert (parts.source, parts.labels) == (
        str(SAMPLE.parent / "models/parts.onnx"),
        ["bolt", "nut", "washer"],
    )
    assert (parts.image.size, parts.image.keep_aspect, parts.image.std) == ((96, 128), True, (0.25,))


def test_flags_win_over_variables_and_variables_over_the_whole_file():
    environment = {"CONVSERVE_PORT": "1", "CONVSERVE_PRECISION": "bf16", "CONVSERVE_CONFIG": str(SAMPLE)}
    settings = load_settings({"port": "2", "precision": None}, environment, None)
    assert (settings.port, settings.for_model("parts").precision, settings.l2_pinning) == (2, "bf16", "on")


def test_deny_is_repeated_or_separated_by_commas():
    assert load_settings({"deny": ["a", "b*, c"]}, {}, None).deny == ("a", "b*", "c")
    settings = load_settings({}, {"CONVSERVE_DENY": "a,b", "CONVSERVE_FROZEN_PLANS": "1"}, None)
    assert (settings.deny, settings.frozen_plans) == (("a", "b"), True)


@pytest.mark.parametrize(("text", "mode"), [("true", "on"), ("false", "off")])
def test_pinning_may_be_given_as_a_boolean(tmp_path, text, mode):
    (tmp_path / "c.toml").write_text(f"l2_pinning = {text}")
    assert load_settings({}, {}, tmp_path / "c.toml").l2_pinning == mode


def test_kubernetes_service_variables_do_no_harm():
    environment = {"CONVSERVE_PORT": "tcp://10.0.0.1:80", "CONVSERVE_PORT_80_TCP_PROTO": "tcp"}
    assert load_settings({}, environment, None).port == 8000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "c.toml").write_text('port = 1\nhost = "::1"\n', encoding, newline="\r\n")
    assert load_settings({}, {}, tmp_path / "c.toml").host == "::1"


@pytest.mark.parametrize(
    ("flags", "environment", "text", "says"),
    [
        ({"workspace_limit": "64"}, {}, "", "--workspace-limit cannot be '64': give a number with a unit"),
        ({"device": "cuda:0;1"}, {}, "", "one GPU such as cuda:1"),
        (
            {},
            {"CONVSERVE_L2_PINNING": "yes"},
            "",
            "CONVSERVE_L2_PINNING cannot be 'yes'.*'auto', 'on' or 'off'",
        ),
        ({}, {}, "max_batch_delay = 2", "max_batch_delay in .*such as 2ms"),
        ({}, {}, "l2_pining = 'on'", "did you mean l2_pinning"),
        ({}, {}, "[models.a.image]\nmeans = 1", "models.a.image.means .* did you mean mean"),
        ({}, {}, "[models.a]\nmax_batch_size = 0", "models.a.max_batch_size"),
        ({}, {}, "models = ['a.onnx']", "a table of its own"),
        ({}, {}, "max-queue = 1\nmax_queue = 2", "twice"),
        ({}, {}, "version = 2", "this release reads version 1"),
        ({}, {}, "port = ", "not valid TOML"),
    ],
)
def test_a_bad_setting_is_named_where_it_was_given(tmp_path, flags, environment, text, says):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UserError, match=says):
        load_settings(flags, environment, tmp_path / "c.toml")


def test_sizes_and_durations_carry_their_unit():
    assert [parse_size(text) for text in ("64MiB", "1.5 kib", "2MB", "0")] == [64 << 20, 1536, 2_000_000, 0]
    assert [parse_duration(text) for text in ("2ms", "500µs", "1s")] == [0.002, 0.0005, 1]
