"""The reference pages name everything that the code offers."""

from pathlib import Path
from typing import get_args

import pytest

from gpu.graph.probe import PROBE_LENGTHS
from gpu.plan.l2 import L2Reason, SchemeKind
from gpu.plan.tuned import FAILURES
from gpu.runtime.nvml import READINGS
from scripts.operator_table import PAGE, with_table
from service.engine.messages import DeviceReason
from service.models.image_settings import ImageSettings
from service.settings import FLAGS
from service.supervisor import metrics, triton_metrics
from service.supervisor.plan_metrics import PLAN_GAUGES

NAMES = {
    "settings": [f"--{flag.replace('_', '-')}" for flag in FLAGS],
    "metrics": [
        *PLAN_GAUGES,
        *(f"gpu_{name}" for name in READINGS),
        *(f"{name}_total" for name in metrics.COUNTERS),
        *metrics.HISTOGRAMS,
        *triton_metrics.COUNTS,
        *triton_metrics.GPU_READINGS,
    ],
    "shapes": list(map(str, PROBE_LENGTHS)),
    "models": [*get_args(DeviceReason), *ImageSettings.model_fields],
    "planning": FAILURES,
    "l2": [*get_args(L2Reason), *get_args(SchemeKind)],
}


@pytest.mark.parametrize("page", NAMES)
def test_a_page_leaves_nothing_out(page):
    text = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text()
    assert [name for name in NAMES[page] if f"`{name}`" not in text] == []


def test_the_operator_table_is_the_codes():
    assert PAGE.read_text() == with_table(PAGE.read_text()), "run scripts/operator_table.py"
