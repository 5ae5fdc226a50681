import json
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import onnx
import pytest
from typer.testing import CliRunner

from service.cli import app
from tests.onnx_models import Builder, residual_network, save
from tests.servers import convserve

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def path(tmp_path):
    return save(residual_network(), tmp_path / "net.onnx")


def failure(*arguments):
    result = convserve(*arguments, **NO_GPU)
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", ["serve", "plan", "tune", "conv", "bench", "check", "doctor"])
def test_each_command_has_help(command):
    result = CliRunner().invoke(app, [command, "--help"])
    assert (result.exit_code, "--cache-dir" in result.stdout) == (0, True)


def test_a_plan_is_printed_in_utf_8_whatever_the_locale(path):
    model = onnx.load(path)
    model.graph.node[0].name = "卷积"
    onnx.save(model, path)
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for form in ([], ["--json"]):
        result = convserve("plan", path, "--for-h100", *form, **ascii_locale)
        assert (result.returncode, "卷积" in result.stdout) == (0, True), result.stderr


def test_version_is_the_distributions():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"convserve {version('convserve')}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("se", ["serve"]), ("serve --l2-p", ["--l2-pinning"]), ("plan --l2-pinning o", ["on", "off"])],
)
def test_bash_completes_commands_flags_and_values(typed, offered):
    script = convserve(_CONVSERVE_COMPLETE="source_bash").stdout
    script += f"""
        COMP_WORDS=(convserve {typed}) COMP_CWORD={len(typed.split())}
        _convserve_completion {Path(sys.executable).with_name("convserve")}
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == offered


def test_plan_prints_json_alone_on_stdout(path):
    plan = json.loads(convserve("plan", path, "--json", "--precision", "fp16", **NO_GPU).stdout)
    assert (plan["device"], plan["precision"], plan["l2"]["reason"]) == ("cpu", "fp32", "no_gpu")


def test_cuda_without_a_gpu_is_an_error_and_never_a_fallback(path):
    assert "--device cuda cannot be used" in failure("serve", path, "--port", "0", "--device", "cuda")


def test_bench_needs_a_gpu_and_batch_sizes(path):
    assert "measures time on a GPU" in failure("bench", path)
    assert "such as 1,8,32" in failure("bench", path, "--batch", "0,x")
    assert "cannot be '0,8'" in failure("bench", path, "--batch", "0", "--batch", "8")


def test_tune_conv_and_diff_say_what_they_lack(path):
    assert "cannot be used: " in failure("tune", path)
    assert "no kernels to compare" in failure("plan", path, "--diff")
    assert "measures time on a GPU" in failure("conv", "-c", "8", "-k", "8", "--size", "28×28")
    assert "--size cannot be '0x4'" in failure("conv", "-c", "8", "-k", "8", "--size", "0x4")


def test_a_port_that_is_taken_is_named(path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in failure("serve", path, "--port", port)


def test_a_model_that_nothing_can_run_gets_one_line(tmp_path):
    b = Builder(opset=99)
    path = save(b.model(b.Relu(b.input("N", 4))), tmp_path / "future.onnx")
    line = failure("serve", path, "--port", "0")
    assert "cannot load future" in line
    assert "Opset 99" in line


def test_labels_must_be_as_many_as_the_classes(path):
    path.with_name("labels.txt").write_text("a title\n" + "label\n" * 10)
    assert "10 classes, but 11 labels" in failure("serve", path, "--port", "0")


def test_doctor_says_what_to_fix(tmp_path):
    (tmp_path / "file").touch()
    result = convserve("doctor", "--cache-dir", tmp_path / "file" / "cache", **NO_GPU)
    assert result.returncode == 1
    assert "set --cache-dir" in result.stdout
    assert "serves on the CPU" in result.stdout


def test_the_server_imports_neither_torch_nor_triton():
    names = "service.supervisor.server, service.worker.process, service.engine.process, gpu.load.session"
    check = f"import sys, {names}; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", check], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "triton"} & set(modules)


def test_plan_predicts_the_memory_of_several_models_and_what_a_limit_takes_without_a_gpu(tmp_path):
    paths = [save(residual_network(size=size), tmp_path / f"side{size}.onnx") for size in (16, 256)]
    small, large = json.loads(convserve("plan", *paths, "--for-h100", "--json").stdout)
    assert (small["model"], large["model"], small["memory"]) == ("side16", "side256", large["memory"])
    assert large["memory"]["weight_bytes"] == small["weight_bytes"] + large["weight_bytes"]
    assert large["memory"]["activation_bytes"] == large["programs"][-1]["activation_bytes"]
    limited = convserve(
        "plan", *paths, "--for-h100", "--memory-limit", f"{large['memory']['total_bytes'] - 1}B"
    )
    assert "gave up  batch size 32, to fit --memory-limit" in limited.stdout
    refused = convserve("plan", *paths, "--for-h100", "--memory-limit", "1MiB")
    assert (refused.returncode, "need at least" in refused.stderr) == (1, True)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_escape_codes_in_a_models_names_do_not_reach_the_terminal(tmp_path, flags):
    b = Builder()
    model = b.model(b.conv(b.input(1, 3, 4, 4), 3, 8, name="red\x1b[31m\x9b2J\x07"))
    result = convserve("plan", save(model, tmp_path / "net\x1b]0;.onnx"), "--for-h100", *flags, **NO_GPU)
    assert (result.returncode, "red\\u001b[31m" in result.stdout) == (0, True), result.stderr
    assert not set("\x1b\x9b\x07") & set(result.stdout + result.stderr)
