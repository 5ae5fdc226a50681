"""The metrics' names, types and labels."""

import re

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.released import ROOT, missing


def described(name, kind, labels):
    """One fact for the type and one for each label, so that a later release may add a label."""
    return [f"{name} is of type {kind}", *(f"{name} has the label {label}" for label in labels)]


def scraped(text):
    for family in text_string_to_metric_families(text):
        name = family.name + "_total" * (family.type == "counter")
        for sample in family.samples:
            yield from described(name, family.type, sample.labels.keys() - {"le"})
            for label in sample.labels.keys() & {"outcome", "decoder"}:
                yield f"{name} has {label}={sample.labels[label]}"


def documented():
    """From the manual's tables, which tests/test_docs.py holds to the code. They leave `version` implied."""
    for line in (ROOT / "docs/metrics.md").read_text().splitlines():
        if row := re.match(r"\| `(\w+)` \|(?: (gauge|counter|histogram) \|)?([\w, ]*)\|", line):
            name, kind, labels = row[1], row[2], re.findall(r"\w+", row[3])
            labels += ["version"] * ("model" in labels)
            if kind:
                yield from described(f"convserve_{name}", kind, labels)
            else:
                yield from (f"{name} has the label {label}" for label in labels)


def test_a_cpu_server_emits_its_released_metrics(server):
    assert server.infer("resnet", {"x": np.zeros((1, 3, 16, 16), np.float32)}).status_code == 200
    assert missing("metrics-cpu.txt", scraped(server.http.get("/metrics").text)) == []


def test_the_metrics_that_need_a_gpu_are_still_defined():
    assert missing("metrics-gpu.txt", documented()) == []
