"""Compose reads its files with no engine. Nothing here builds or runs a container."""

import json
from pathlib import Path

import pytest
import yaml

from service import __version__
from service.config.settings import load_settings
from tests.deploy.programs import DEPLOY, run

pytestmark = pytest.mark.slow


def services(*files, **environment):
    flags = (flag for name in ("compose.yaml", *files) for flag in ("-f", DEPLOY / "docker" / name))
    return json.loads(run("docker-compose", *flags, "config", "--format=json", **environment))["services"]


def mounted(service, target):
    [source] = (volume["source"] for volume in service["volumes"] if volume["target"] == target)
    return yaml.safe_load(Path(source).read_text())


def test_variables_choose_the_models_and_the_pinning_and_the_second_file_drops_the_gpu():
    gpu = services(MODELS="/models/a.onnx /models/b.onnx", CONVSERVE_L2_PINNING="on")["convserve"]
    assert (gpu["image"], gpu["command"][1:]) == (
        f"convserve:{__version__}",
        ["/models/a.onnx", "/models/b.onnx"],
    )
    assert load_settings({}, gpu["environment"], None).l2_pinning == "on"
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    cpu = services("compose.cpu.yaml")["convserve"]
    assert (cpu.get("deploy"), load_settings({}, cpu["environment"], None).device) == (None, "cpu")


def test_the_three_services_find_each_other_and_listen_on_loopback():
    found = services()
    ports = {name: service["ports"][0] for name, service in found.items()}
    assert {port["host_ip"] for port in ports.values()} == {"127.0.0.1"}
    targets = mounted(found["prometheus"], "/etc/prometheus/targets.yml")
    assert targets == [{"targets": [f"convserve:{ports['convserve']['target']}"]}]
    for rules in mounted(found["prometheus"], "/etc/prometheus/prometheus.yml")["rule_files"]:
        assert mounted(found["prometheus"], f"/etc/prometheus/{rules}")["groups"]
    [source] = mounted(found["grafana"], "/etc/grafana/provisioning/datasources/convserve.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{ports['prometheus']['target']}"
    [provider] = mounted(found["grafana"], "/etc/grafana/provisioning/dashboards/convserve.yml")["providers"]
    assert mounted(found["grafana"], provider["options"]["path"] + "/convserve.json")["panels"]
