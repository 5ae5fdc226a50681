import os
import re
import socket
import sys
import uuid
from pathlib import Path

import pytest

from service.config.settings import load_settings
from tests.deploy.conftest import answers_rightly
from tests.deploy.programs import DEPLOY, run
from tests.servers import convserve, started

UNIT = (DEPLOY / "systemd/convserve.service").read_text().replace("/opt/convserve", sys.prefix)
LINES = (DEPLOY / "systemd/convserve.env").read_text()


def variables(text):
    return dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))


@pytest.fixture
def notices(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as end:
        end.bind("\0" + (name := uuid.uuid4().hex))
        end.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        yield lambda: variables(end.recv(4096).decode())


@pytest.mark.slow
def test_systemd_finds_nothing_wrong_with_the_unit_and_rates_it_as_hardened(tmp_path):
    (path := tmp_path / "convserve.service").write_text(UNIT)
    run("systemd-analyze", "verify", "--recursive-errors=no", path)
    assert (
        "OK" in run("systemd-analyze", "security", "--offline=true", "--threshold=20", path).splitlines()[-1]
    )


def test_each_line_of_the_environment_file_is_a_setting():
    given = variables(LINES.replace("#CONVSERVE_P", "CONVSERVE_P"))
    names = {name.removeprefix("CONVSERVE_").lower() for name in given.keys() - {"MODELS"}}
    assert load_settings({}, given, None).model_fields_set == names


def test_the_units_command_reports_readiness_and_its_stop_and_one_line_switches_pinning(notices, model_path):
    given = variables(LINES.replace("L2_PINNING=auto", "L2_PINNING=off"))
    given |= {"CONVSERVE_PORT": "0", "CONVSERVE_DEVICE": "cpu"}
    program, *arguments = variables(UNIT)["ExecStart"].replace("$MODELS", str(model_path)).split()
    with started([Path(program), *arguments], **given) as server:
        assert notices() == {"READY": "1", "STATUS": f"Ready at {server.url}"}
        assert answers_rightly(server)
        assert server.metric("l2_info", mode="off", reason="disabled") == server.metric("ready") == 1
    assert (notices()["STOPPING"], server.process.returncode) == ("1", 0)


def test_a_failed_start_is_never_ready_and_its_status_is_the_cause(notices):
    convserve("serve", os.devnull + "/absent.onnx", "--port", "0")
    assert re.fullmatch(r"there is no \S+absent.onnx; .*", "".join(notices().values()))
