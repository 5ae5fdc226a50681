"""Triton's layout and its config.pbtxt."""

import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig

from gpu.errors import UserError
from scripts.reference import DOCS
from service.config.settings import Settings, load_settings
from service.models.source import resolve_models
from service.models.triton_config import GROUPS, HONOURED, UNSUPPORTED
from tests.onnx_models import perceptron, save

CONFIG = """
# As Triton's own examples have it.
name: "net"
platform: "onnxruntime_onnx"
max_batch_size : 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ 4 ] } ]
output [ { name: "y", data_type: TYPE_FP32, dims: [ 2 ], label_filename: "names.txt" } ]
dynamic_batching { preferred_batch_size: [ 4 ] max_queue_delay_microseconds: 1500 }
instance_group [ { count: 2 kind: KIND_GPU } ]
"""


def repository(folder, config=None, versions=(1,), name="net"):
    for version in versions:
        save(perceptron((4, 2)), folder / name / str(version) / "model.onnx")
    if config is not None:
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.pbtxt").write_text(config)
        (folder / name / "names.txt").write_text("cat\ndog\n")
    return str(folder)


def titles(*arguments, **settings):
    return [source.title for source in resolve_models(arguments, Settings(**settings))]


def test_batching_and_labels_are_taken_and_the_other_fields_are_named(tmp_path):
    [source] = resolve_models([repository(tmp_path, CONFIG)], Settings())
    assert (source.settings.max_batch_size, source.settings.max_batch_delay) == (8, 0.0015)
    assert source.labels_of(["y"]) == {"y": {0: "cat", 1: "dog"}}
    assert set(source.ignored_fields) == {"dynamic_batching.preferred_batch_size", "instance_group"}


@pytest.mark.parametrize(
    ("flag", "toml", "expected"),
    [(None, "max_batch_size = 4", 8), (None, "[models.net]\nmax_batch_size = 4", 4), ("2", "", 2)],
)
def test_config_pbtxt_yields_to_the_models_table_and_to_flags_alone(tmp_path, flag, toml, expected):
    (tmp_path / "config.toml").write_text(toml)
    settings = load_settings({"max_batch_size": flag}, {}, tmp_path / "config.toml")
    [source] = resolve_models([repository(tmp_path, CONFIG)], settings)
    assert source.settings.max_batch_size == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, [10]),
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy: { all: {} }", [1, 2, 10]),
        ("version_policy { specific { versions: [2, 1] } }", [1, 2]),
    ],
)
def test_the_version_policy_picks_among_the_numbered_folders(tmp_path, config, expected):
    folder = repository(tmp_path, config, (1, 2, 10, "011", "next"))
    assert titles(folder) == [f"net/{version}" for version in expected]


def test_a_repository_goes_beside_other_models_and_one_of_its_folders_is_a_model_too(tmp_path):
    folder, file = repository(tmp_path / "r"), save(perceptron((4, 2)), tmp_path / "lone.onnx")
    repository(tmp_path / "r", name="other")
    repository(tmp_path / "r", name="..2026_01_01")
    assert titles(str(file), folder) == ["lone", "net/1", "other/1"]
    assert titles(folder, load_model="other") == ["other/1"]
    assert titles(f"renamed={folder}/net") == ["renamed/1"]
    assert titles(f"other={folder}") == ["other/1"]


def test_the_file_may_have_another_name_or_be_a_folder_and_side_files_lie_at_either_level(tmp_path):
    repository(tmp_path, 'default_model_filename: "big.onnx"', versions=())
    path = save(perceptron((4, 2)), tmp_path / "net" / "3" / "big.onnx" / "model.onnx")
    (tmp_path / "net" / "preprocessor_config.json").write_text('{"image_mean": 0.5}')
    (tmp_path / "net" / "3" / "labels.txt").write_text("a\nb\n")
    [source] = resolve_models([str(tmp_path)], Settings())
    assert (source.path, source.image.mean, source.labels) == (path, (0.5,), {0: "a", 1: "b"})


def test_a_model_for_another_backend_is_left_out_with_a_warning(tmp_path, caplog):
    repository(tmp_path, 'platform: "ensemble"', versions=(), name="pipeline")
    assert titles(repository(tmp_path)) == ["net/1"]
    assert "Leaving out pipeline, which is for Triton's ensemble" in caplog.text


@pytest.mark.parametrize(
    ("config", "versions", "message"),
    [
        ("max_batch_sise: 8", [1], r"config.pbtxt is not a model configuration: 1:1 .*max_batch_sise"),
        ("dynamic_batching {", [1], "is not a model configuration"),
        ('name: "other"', [1], "must be its folder's, 'net'"),
        ("max_batch_size: -1", [1], "give 0 to 4096"),
        ("", [], "has no version; put the model at"),
        ("version_policy { specific { versions: 2 } }", [1], r"there is no \S+2/model.onnx"),
        ("version_policy { specific {} }", [1], "names no version"),
        ('output { label_filename: "../names.txt" }', [1], "outside the model's folder"),
        ('default_model_filename: "/model.onnx"', [1], "outside the model's folder"),
        ('output { label_filename: "none.txt" }', [1], "cannot read"),
    ],
)
def test_a_wrong_config_is_refused_with_its_cause(tmp_path, config, versions, message):
    with pytest.raises(UserError, match=message):
        titles(repository(tmp_path, config, versions))


def test_names_that_clash_or_are_missing_are_refused(tmp_path):
    one, two = repository(tmp_path / "one"), repository(tmp_path / "two")
    (tmp_path / "empty").mkdir()
    for arguments, settings, message in [
        ([one, two], {}, "two models are named 'net'"),
        ([one, f"{two}/net"], {}, "two models are named 'net'"),
        ([one], {"load_model": "nett"}, r"--load-model names 'nett', but the repositories have \['net'\]"),
        ([f"all={one}"], {}, r"is a repository with no 'all'; name one of \['net'\]"),
        ([str(tmp_path / "empty")], {}, "has no model"),
    ]:
        with pytest.raises(UserError, match=message):
            titles(*arguments, **settings)


@pytest.mark.parametrize(("flag", "expected"), [(None, "fp16"), ("fp32", "fp32")])
def test_tensorrts_precision_mode_is_the_precision_unless_a_flag_gives_one(tmp_path, flag, expected):
    config = """optimization { execution_accelerators { gpu_execution_accelerator: [{
        name: "tensorrt"
        parameters { key: "precision_mode" value: "FP16" }
        parameters { key: "max_workspace_size_bytes" value: "1073741824" }
    }] } }"""
    [source] = resolve_models([repository(tmp_path, config)], load_settings({"precision": flag}, {}, None))
    assert source.settings.precision == expected
    assert source.ignored_fields == ("tensorrt's max_workspace_size_bytes",)


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ("sequence_batching {}", "sequence_batching"),
        ("ensemble_scheduling {}", "ensemble_scheduling"),
        ("model_transaction_policy { decoupled: true }", "decoupled"),
        ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch"),
        ('batch_input { target_name: "x" }', "batch_input"),
        ('model_repository_agents { agents { name: "checksum" } }', "agents"),
    ],
)
def test_a_field_that_would_change_the_answers_keeps_that_model_alone_from_loading(tmp_path, config, field):
    with pytest.raises(UserError, match=field):
        titles(repository(tmp_path, config))
    unsupported = {}
    [source] = resolve_models([repository(tmp_path, name="other")], Settings(), unsupported)
    assert (source.name, field in unsupported["net"]) == ("other", True)


def test_the_manual_puts_each_of_tritons_fields_where_the_code_does():
    fields = []
    for field in ModelConfig.DESCRIPTOR.fields:
        is_group = field.name in GROUPS
        fields += (
            [f"{field.name}.{each.name}" for each in field.message_type.fields] if is_group else [field.name]
        )
    sections = dict(part.split("\n", 1) for part in (DOCS / "triton.md").read_text().split("\n### "))
    for field in fields:
        is_honoured = field in (*HONOURED, "optimization.execution_accelerators")
        heading = "Honoured" if is_honoured else "Not ready" if field in UNSUPPORTED else "Ignored"
        assert f"`{field}`" in sections[heading], field
