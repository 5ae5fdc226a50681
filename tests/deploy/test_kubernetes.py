"""The chart and the KServe runtime, submitted to a real API server. What their containers would run is then
run as a plain process, with folders in place of the volumes."""

import shutil
from pathlib import Path

import pytest
import yaml

from service import __version__
from service.config.settings import load_settings
from tests.deploy.cluster import local_cluster
from tests.deploy.conftest import answers_rightly
from tests.deploy.programs import DEPLOY, ROOT
from tests.servers import COMMAND, started

pytestmark = pytest.mark.slow

CHART = DEPLOY / "helm/convserve"
ALERTS = DEPLOY / "prometheus/alerts.yml"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def pod_of(cluster, name):
    return cluster.admit_pod(cluster.get("deployment", name)["spec"]["template"]["spec"])


def settings_of(cluster, name, folder):
    (folder / "c.toml").write_text(cluster.get("configmap", name)["data"]["convserve.toml"])
    return load_settings({}, {}, folder / "c.toml")


def container_process(container, arguments, *flags):
    environment = {variable["name"]: variable["value"] for variable in container["env"]}
    return started([*COMMAND, *arguments, "--port", "0", *flags], **environment)


def probe_statuses(server, container):
    probes = (container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness"))
    return {server.status(probe["httpGet"]["path"]) for probe in probes}


def test_the_defaults_ask_for_a_gpu_shared_memory_a_shared_store_and_time_to_drain(cluster, tmp_path):
    cluster.helm("lint", "--strict", CHART)
    cluster.helm("install", "convserve", CHART)
    pod, settings = pod_of(cluster, "convserve"), settings_of(cluster, "convserve", tmp_path)
    [container], volumes = pod["containers"], {volume["name"]: volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert container["image"] == f"convserve:{__version__}"
    assert (container["resources"]["limits"]["nvidia.com/gpu"], settings.devices) == ("1", ["cuda:0"])
    assert [port["containerPort"] for port in container["ports"]] == [settings.port, settings.grpc_port]
    assert mounts["/dev/shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "1Gi"}
    assert "CONVSERVE_CACHE_DIR=/var/lib/convserve " in (DEPLOY / "docker/Dockerfile").read_text()
    claim = cluster.get("pvc", mounts["/var/lib/convserve"]["persistentVolumeClaim"]["claimName"])
    assert (claim["spec"]["accessModes"], settings.planner) == (["ReadWriteMany"], "tuned")
    handover = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > handover + settings.drain_timeout


def test_one_value_switches_pinning_and_restarts_the_pods_and_the_store_outlives_the_release(
    cluster, tmp_path
):
    cluster.helm("install", "pair", CHART, "--set", "gpus=2")
    before = cluster.get("deployment", "pair-convserve")["spec"]["template"]
    cluster.helm("upgrade", "pair", CHART, "--reuse-values", "--set", "config.l2_pinning=off")
    settings = settings_of(cluster, "pair-convserve", tmp_path)
    assert (settings.l2_pinning, settings.devices) == ("off", ["cuda:0", "cuda:1"])
    assert cluster.get("deployment", "pair-convserve")["spec"]["template"] != before
    cluster.helm("uninstall", "pair")
    assert "deletionTimestamp" not in cluster.get("pvc", "pair-convserve")["metadata"]


def test_every_value_of_chart_0_1_is_taken_and_its_pod_would_serve(cluster, tmp_path, model_path):
    name, values = "full-convserve", ROOT / "tests/samples/helm-values-0.1.yaml"
    cluster.helm("install", "full", CHART, "-f", values, "--set-file", f"monitoring.rules={ALERTS}")
    scaler, monitor, service = (cluster.get(kind, name) for kind in ("hpa", "servicemonitor", "service"))
    target = {"type": "AverageValue", "averageValue": "16"}
    assert scaler["spec"]["metrics"][0]["pods"] == {
        "metric": {"name": "convserve_queue_depth"},
        "target": target,
    }
    assert (scaler["spec"]["scaleTargetRef"]["name"], scaler["spec"]["minReplicas"]) == (name, 2)
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "convserve"
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert monitor["metadata"]["labels"]["release"] == "monitoring"
    assert cluster.get("prometheusrule", name)["spec"] == yaml.safe_load(ALERTS.read_text())

    container, _ = pod_of(cluster, name)["containers"]
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    for path in mounts.values():
        Path(f"{tmp_path}{path}").mkdir(parents=True)
    shutil.copy(model_path, f"{tmp_path}{mounts['models']}")
    Path(f"{tmp_path}{mounts['keys']}/keys").write_text("secret\n")
    config = cluster.get("configmap", name)["data"]["convserve.toml"]
    Path(f"{tmp_path}{mounts['config']}/convserve.toml").write_text(config.replace('"/', f'"{tmp_path}/'))
    arguments = [f"{tmp_path}{text}" if text.startswith("/") else text for text in container["args"]]
    with container_process(container, arguments) as server:
        assert (probe_statuses(server, container), server.status("/v2")) == ({200}, 401)
        server.http.headers["Authorization"] = "Bearer secret"
        assert answers_rightly(server)
        assert (server.metric("l2_info", mode="on"), server.metric("max_batch_size")) == (1, 4)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("replica=2", "replica"),
        ("gpus=many", "gpus"),
        ("config.drain-timeout=1s", "use drainSeconds instead"),
    ],
)
def test_a_wrong_value_is_refused_by_name(cluster, value, message):
    assert message in cluster.helm("template", CHART, "--set", value, status=1)


@pytest.mark.parametrize("place", ["net.onnx", "resnet-50/1/model.onnx"])
def test_the_kserve_runtime_would_serve_under_its_services_name(cluster, tmp_path, model_path, place):
    cluster.kubectl("apply", "-f", DEPLOY / "kserve")
    service = cluster.get("inferenceservice", "resnet-50")["spec"]["predictor"]["model"]
    runtime = cluster.get("servingruntime", service["runtime"])["spec"]
    assert service["protocolVersion"] in runtime["protocolVersions"]
    assert service["modelFormat"]["name"] == runtime["supportedModelFormats"][0]["name"]
    [container] = cluster.admit_pod({"containers": runtime["containers"]})["containers"]
    assert container["image"] == f"convserve:{__version__}"
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(model_path, tmp_path / place)
    arguments = [text.replace("{{.Name}}=/mnt/models", f"resnet-50={tmp_path}") for text in container["args"]]
    with container_process(container, arguments, "--device", "cpu") as server:
        assert probe_statuses(server, container) == {200}
        assert answers_rightly(server, "resnet-50")
