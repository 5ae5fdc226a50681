from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from service.cli.plan import plan_for_h100
from service.config.settings import Settings
from service.ipc.snapshot import EngineSnapshot
from service.ipc.view import ModelKey
from service.metrics import plan_metrics, series
from service.models.source import resolve_models
from tests.onnx_models import random_inputs, residual_network
from tests.service.conftest import MODELS


def test_requests_are_counted_by_outcome_and_batches_by_rows(server):
    def counts():
        outcomes = [server.metric("requests_total", model="net", outcome=name) for name in ("ok", "invalid")]
        names = ("batch_size_sum", "batch_size_count", "compute_seconds_count", "queue_seconds_count")
        return np.array([*outcomes, *(server.metric(name, model="net", version="1") for name in names)])

    before = counts()
    server.infer("net", random_inputs(MODELS["net"], 11))
    server.infer("net", {})
    assert (counts() - before).tolist() == [1, 1, 11, 2, 2, 1]
    assert server.metric("queue_depth", model="net") == 0


def test_tritons_names_carry_the_same_counts(server):
    server.infer("net", random_inputs(MODELS["net"], 3))
    server.infer("net", {})
    lines = (line.rpartition(" ") for line in server.http.get("/metrics").text.splitlines())
    values = {name: float(value) for name, _, value in lines if name.startswith("nv_")}
    labels = 'model="net",version="1"'
    assert values[f"nv_inference_count{{{labels}}}"] == server.metric("batch_size_sum", model="net") >= 3
    assert values[f"nv_inference_request_success{{{labels}}}"] == server.metric(
        "requests_total", model="net", outcome="ok"
    )
    assert values['nv_inference_request_failure{model="net",reason="OTHER",version="1"}'] >= 1
    seconds = server.metric("request_seconds_sum", model="net")
    assert values[f"nv_inference_request_duration_us{{{labels}}}"] == pytest.approx(1e6 * seconds)


def test_a_cpu_says_why_and_reserves_nothing(server):
    assert server.metric("model_info", model="net", device="cpu", precision="fp32", reason="requested") == 1
    assert server.metric("model_info", model="half", precision="fp16") == 1
    assert server.metric("l2_info", device="cpu", mode="on", reason="no_gpu") == 1
    for name in ("l2_pinning_active", "l2_requested_bytes", "l2_set_aside_bytes", "l2_max_set_aside_bytes"):
        assert server.metric(name, device="cpu") == 0
    assert server.metric("graph_replays_total", model="net") == 0


def test_a_request_never_makes_a_series(server):
    server.infer("made-up", {})
    server.http.post("/v2/models/net/versions/made-up/infer")
    assert "made-up" not in server.http.get("/metrics").text


def test_names_from_a_models_file_stay_text_in_labels_even_if_they_are_not_utf8(tmp_path):
    model, odd = residual_network(), 'a"} 1\nconvserve_forged{b="\\'
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    convolutions[0].name, convolutions[1].name = odd, "LATIN"
    (path := tmp_path / "net.onnx").write_bytes(model.SerializeToString().replace(b"LATIN", b"caf\xe9s"))
    settings = Settings(max_batch_size=1)
    [(_, info)] = plan_for_h100(resolve_models([str(path)], settings), settings).models
    samples = plan_metrics.samples(EngineSnapshot({ModelKey("net", "1"): info}))
    gauges = SimpleNamespace(collect=lambda: series.families(samples))
    families = text_string_to_metric_families(generate_latest(gauges).decode())
    layers = {sample.labels.get("layer") for family in families for sample in family.samples}
    assert {odd, "caf\ufffds"} <= layers
