"""The reference pages name everything that the code offers."""

import re
from typing import get_args

import pytest

from gpu.graph.probe import PROBE_LENGTHS
from gpu.plan.kernel_selection.tuned import FAILURES
from gpu.plan.l2.policy import L2Reason, SchemeKind
from scripts.reference import DOCS, with_tables
from service.config.image import ImageSettings, Resize
from service.config.settings import FLAGS, TaskName
from service.ipc.engine_messages import DeviceReason
from service.metrics import triton_metrics
from service.metrics.series import SERIES
from service.models.image_processors import PROCESSORS

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
NAMES = {
    "settings": [f"--{flag.replace('_', '-')}" for flag in FLAGS],
    "metrics": [
        *(name + "_total" * (series.kind == "counter") for name, series in SERIES.items()),
        *triton_metrics.COUNTS,
        *triton_metrics.GPU_READINGS,
    ],
    "shapes": list(map(str, PROBE_LENGTHS)),
    "models": get_args(DeviceReason),
    "images": [*ImageSettings.model_fields, *get_args(Resize), *PROCESSORS],
    "predict": get_args(TaskName),
    "planning": FAILURES,
    "l2": [*get_args(L2Reason), *get_args(SchemeKind)],
}


@pytest.mark.parametrize("page", NAMES)
def test_a_page_leaves_nothing_out(page):
    text = (DOCS / f"{page}.md").read_text()
    assert [name for name in NAMES[page] if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_tables_are_the_codes(page):
    assert page.read_text() == with_tables(page.read_text()), "run python -m scripts.reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
