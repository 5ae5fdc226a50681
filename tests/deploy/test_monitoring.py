"""Prometheus, as shipped, scrapes a server on the CPU, one that pages, and a recording from an H100."""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import yaml

from service.metrics.series import SERIES
from tests.deploy.conftest import answers_rightly
from tests.deploy.programs import DEPLOY, ROOT, run, running
from tests.servers import PAGED_INPUTS, Server, free_port, serving, serving_paged, wait_for

pytestmark = pytest.mark.slow

RECORDED = ROOT / "tests/samples/metrics-h100.txt"
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "grafana/convserve.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}


@dataclass
class Monitored:
    server: Server
    api: httpx.Client

    def get(self, path, **parameters):
        answer = self.api.get(path, params=parameters)
        assert answer.status_code == 200, answer.text
        return answer.json()["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def alerts(self):
        return {(a["labels"]["alertname"], a["labels"]["source"]) for a in self.get("alerts")["alerts"]}


@pytest.fixture(scope="module")
def monitored(tmp_path_factory, model_path):
    folder, port, recorded_port = tmp_path_factory.mktemp("prometheus"), free_port(), free_port()
    shutil.copy(DEPLOY / "prometheus/alerts.yml", folder)
    shutil.copy(RECORDED, folder / "metrics.txt")
    (folder / "prometheus.yml").write_text(
        (DEPLOY / "prometheus/prometheus.yml").read_text().replace("15s", "1s")
    )
    with ExitStack() as stack:
        server = stack.enter_context(serving(model_path, "--l2-pinning", "on", CUDA_VISIBLE_DEVICES=""))
        stack.enter_context(
            running(folder, sys.executable, "-m", "http.server", "-b127.0.0.1", recorded_port)
        )
        paging = stack.enter_context(serving_paged(folder))
        recorded = {"source": "recorded", "__metrics_path__": "/metrics.txt"}
        targets = [
            {"targets": [f"127.0.0.1:{server.port}"], "labels": {"source": "live"}},
            {"targets": [f"127.0.0.1:{recorded_port}"], "labels": recorded},
            {"targets": [f"127.0.0.1:{paging.port}"], "labels": {"source": "paging"}},
        ]
        (folder / "targets.yml").write_text(yaml.dump(targets))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        stack.enter_context(running(folder, "prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"))
        api = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False))

        def has_seen_traffic():
            assert answers_rightly(server)
            assert [paging.infer(name, PAGED_INPUTS).status_code for name in "ab"] == [200, 200]
            with suppress(httpx.ConnectError, AssertionError):
                scraped_twice = watched.query("sum_over_time(up[1m]) > 2")
                return len(scraped_twice) == 3 and watched.query("rate(convserve_requests_total[1m]) > 0")

        watched = Monitored(server, api)
        wait_for(has_seen_traffic)
        yield watched


def test_promtool_accepts_the_configuration_and_each_rule_fires_in_its_own_cases_alone():
    assert "7 rules found" in run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    assert "SUCCESS" in run("promtool", "test", "rules", cases := Path(__file__).with_name("alerts_test.yml"))
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == {rule["alert"] for rule in RULES}


def test_promtool_finds_no_fault_in_the_exposition(monitored):
    for text in (monitored.server.http.get("/metrics").text, RECORDED.read_text()):
        assert run("promtool", "check", "metrics", stdin=text) == ""


def test_queries_and_the_recording_name_only_metrics_that_the_server_has():
    texts = [*QUERIES.values(), *(rule["expr"] for rule in RULES), RECORDED.read_text()]
    names = {name for text in texts for name in re.findall(r"convserve_(\w+)", text)}
    assert [n for n in names if not {n, re.sub("_(total|bucket|sum|count)$", "", n)} & SERIES.keys()] == []


@pytest.mark.parametrize("title", QUERIES)
def test_each_query_of_the_dashboard_gives_a_number(monitored, title):
    expression = re.sub(r"\$__\w+", "1m", re.sub(r"\$(instance|model)", ".*", QUERIES[title]))
    assert [series for series in monitored.query(expression) if series["value"][1] != "NaN"]


def test_the_dashboards_variables_have_values(monitored):
    found = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found[label] = monitored.get(
            f"label/{label}/values", **{"match[]": selector.replace("$instance", ".*")}
        )
    assert (f"127.0.0.1:{monitored.server.port}" in found["instance"], "net" in found["model"]) == (
        True,
        True,
    )


def test_the_autoscalers_query_gives_a_queue_depth_for_each_pod(monitored):
    [rule] = yaml.safe_load((DEPLOY / "helm/adapter-values.yaml").read_text())["rules"]["custom"]
    parts = {"Series": rule["seriesQuery"].partition("{")[0], "GroupBy": "source", "LabelMatchers": 'job!=""'}
    expression = re.sub(r"<<\.(\w+)>>", lambda match: parts[match[1]], rule["metricsQuery"])
    assert {series["metric"]["source"] for series in monitored.query(expression)} == {
        "live",
        "recorded",
        "paging",
    }


def test_alerts_follow_a_fallback_a_killed_engine_and_a_server_that_is_gone(monitored):
    expected = {("ConvserveFellBackToCpu", "live"), ("ConvservePinningNotGranted", "live")}
    wait_for(lambda: monitored.alerts() == expected)
    [group] = monitored.get("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)
    os.kill(monitored.server.engine_pid, signal.SIGKILL)
    wait_for(lambda: monitored.alerts() == expected | {("ConvserveEngineRestarted", "live")})
    monitored.server.process.terminate()
    wait_for(lambda: monitored.query("up == 0") and ("ConvserveNotReady", "live") in monitored.alerts())
