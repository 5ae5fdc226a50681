"""Rewrites the manual's tables of operators, settings and metrics from the code.

Usage: .venv/bin/python -m scripts.reference
"""

import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import numpy as np

from gpu.device.nvml import READINGS
from gpu.graph.operators import CONTRIB_OPERATORS, EXPANDED, FAMILIES
from service.config.settings import FLAGS, RunSettings, Settings
from service.ipc.layout import COUNTER_ROW_BYTES
from service.metrics import series, triton_metrics

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(<!-- scripts/reference.py: (\w+) -->\n)(?:\|.*\n)*")
# Where the manual says more of a setting.
_EXPLAINED = {
    "planning.md#precision": ["precision"],
    "int8.md#float-files": ["calibration", "calibration_method"],
    "planning.md#the-check-at-load": ["sample_input", "tolerance"],
    "planning.md#tuning": ["planner", "tune_budget"],
    "planning.md#the-plan-store": ["plan_store", "frozen_plans"],
    "planning.md#banning-a-kernel": ["deny"],
    "shapes.md": ["shape", "max_shapes", "idle_shape_timeout"],
    "l2.md": ["l2_pinning", "l2_budget"],
    "memory.md#the-limit": ["memory_limit"],
    "memory.md#weight-paging": ["page_weights", "host_weight_limit"],
    "operating.md#streams": ["streams"],
    "api.md#images": ["jpeg_decoder"],
    "predict.md#tasks": ["task"],
    "triton.md#grpc": ["grpc_port"],
    "triton.md#shared-memory": ["client_shared_memory"],
    "metrics.md#tritons-names": ["triton_metrics"],
    "repository.md#loading-and-unloading": ["model_control", "load_model"],
    "repository.md#loading-on-demand": ["load_on_demand", "idle_unload"],
    "operating.md#cores-and-gpus": ["workers", "device"],
    "operating.md#failures": ["stall_timeout", "max_restarts", "drain_timeout"],
    "operating.md#keys-and-tls": ["api_key_file", "tls_cert", "tls_key"],
    "operating.md#logs": ["log_format", "access_log"],
    "operating.md#limits": [
        "max_queue", "max_body_size", "max_output_size", "max_request_rows", "max_classes", "client_timeout",
        "max_image_pixels", "max_resized_pixels", "max_image_side", "image_memory", "max_request_images",
    ],
}  # fmt: skip


def operators():
    yield "on the GPU", "except"
    for family in FAMILIES:
        yield ", ".join(f"`{name}`" for name in family.operators), family.limits
    yield ", ".join(f"`{name}`" for name in EXPANDED), "where a node of the function's body is excepted"
    yield (
        "ONNX Runtime's " + ", ".join(f"`{name}`" for _, name in CONTRIB_OPERATORS),
        "with a key-value cache, packed inputs or a causal mask",
    )


def settings(names):
    links = {name: page for page, explained in _EXPLAINED.items() for name in explained}
    yield "flag", "default", ""
    for name in names:
        field, flag = Settings.model_fields[name], f"`--{name.replace('_', '-')}`"
        default = "" if field.default_factory or field.default in (None, ()) else f"`{field.default}`"
        if field.annotation is bool:
            default = "on" if field.default else "off"
        elif get_origin(field.annotation) is Literal:
            others = (f"`{value}`" for value in get_args(field.annotation) if value != field.default)
            default += f" (or {', '.join(others)})"
        yield f"[{flag}]({links[name]})" if name in links else flag, default, _prose(field.description)


def metrics(table):
    yield "metric", "type", "labels", ""
    for name, (meaning, labels, kind) in table.items():
        yield f"`{name}{'_total' * (kind == 'counter')}`", kind, _labels(labels), _prose(meaning)


def triton_names():
    yield "metric", "labels", ""
    models, gpus = {("", ""): np.zeros(COUNTER_ROW_BYTES // 8)}, {"": dict.fromkeys(READINGS, 0)}
    for family in triton_metrics.families(models, gpus):
        yield f"`{family.name}`", _labels(family.samples[0].labels), _prose(family.documentation)


def tables():
    sections = ("PLANS", "MEMORY", "PAGING", "LATER_SHAPES", "L2", "TRAFFIC", "PROCESSES", "GPU")
    return {
        "operators": operators(),
        "model_settings": settings(RunSettings.model_fields),
        "server_settings": settings(name for name in FLAGS if name not in RunSettings.model_fields),
        "triton_names": triton_names(),
        **{section.lower(): metrics(getattr(series, section)) for section in sections},
    }


def with_tables(page):
    def block(match):
        headings, *rows = tables()[match[2]]
        lines = (f"| {' | '.join(row)} |\n" for row in (headings, ["---"] * len(headings), *rows))
        return match[1] + "".join(lines).replace("|  |", "| |")

    return _BLOCK.sub(block, page)


def _labels(labels):
    return ", ".join(label for label in labels if label != "version")


def _prose(text):
    """Flags and names become code."""
    return re.sub(r"--[\w-]+|\w+_\w*\*?|(?<= )\*|\$\w+|~/\.cache", r"`\g<0>`", text)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(with_tables(path.read_text()))
