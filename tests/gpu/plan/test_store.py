import json
import logging
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from gpu.errors import UserError
from gpu.graph.ir import Shape, Window
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, Shortcut
from gpu.plan import subjects
from gpu.plan.l2 import Finding, L2Trial, L2Window, Scheme, Share
from gpu.plan.program import Ranked
from gpu.plan.store import KERNELS, L2_FINDINGS, PROFILES, REPLAYS, WINNERS, PlanStore
from tests.servers import wait_for

SAMPLE = Path(__file__).parents[2] / "samples" / "plan-store-v1"
PROBLEM = ConvProblem(
    Precision.FP16, Shape(8, 64, 56, 56), 256, Window(), shortcut=Shortcut(Shape(8, 64, 56, 56), 1)
)
SUBJECT = subjects.of_problem(PROBLEM)
RECORD = (
    Ranked("triton", "fast", math="fp16", workspace_bytes=0, time_us=9.5, error=0.0004),
    Ranked("cudnn", "eng1", "wrong_result", "an element is off by 2"),
)
SCHEME = Scheme("both", 4096, (Share("net", L2Window(3072, 1.0), 1024),))
TRIAL = L2Trial("net", 1, "swept", 10.0, 9.0, 0.1, 0.08, 0.11, 20)
RECORDS = [
    (KERNELS, SUBJECT, RECORD),
    (WINNERS, {"steps": 1}, ("fast",)),
    (REPLAYS, {"steps": 1}, 1000),
    (L2_FINDINGS, {"schemes": 1}, (Finding(SCHEME, (TRIAL,), True),)),
    (PROFILES, {"steps": 2}, (3.5, 0.0)),
]


def store_in(folder, **changes):
    return replace(PlanStore(folder, "a GPU", {"triton": "3.6.0", "kernels": "abc"}), **changes)


@pytest.mark.parametrize(("kind", "subject", "value"), RECORDS, ids=[kind.name for kind, _, _ in RECORDS])
def test_a_version_1_store_opens_whole(kind, subject, value):
    assert store_in(SAMPLE, frozen=True).find(kind, subject) == value


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"gpu": "another GPU"}, PROBLEM),
        ({"toolchain": {"triton": "3.7.0", "kernels": "abc"}}, PROBLEM),
        ({"toolchain": {"triton": "3.6.0", "kernels": "abd"}}, PROBLEM),
        ({}, replace(PROBLEM, precision=Precision.BF16)),
        ({}, replace(PROBLEM, activation="relu")),
    ],
)
def test_a_record_answers_for_its_own_key_alone(changes, problem):
    assert store_in(SAMPLE, **changes).find(KERNELS, subjects.of_problem(problem)) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace("9.5", '"quick"'),
        lambda text: text.replace("256", "512"),
    ],
)
def test_a_damaged_record_is_a_miss_with_a_log_line_or_an_error_if_frozen(tmp_path, caplog, damage):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    [path] = tmp_path.glob("kernels-*")
    path.write_text(damage(path.read_text()))
    with pytest.raises(UserError, match=path.name):
        store_in(tmp_path, frozen=True).find(KERNELS, SUBJECT)
    with caplog.at_level(logging.WARNING):
        assert store_in(tmp_path).find(KERNELS, SUBJECT) is None
    assert f"{path} is damaged" in caplog.text
    store_in(tmp_path).save(KERNELS, SUBJECT, RECORD)
    assert store_in(tmp_path).find(KERNELS, SUBJECT) == RECORD


def test_a_store_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    with store_in(tmp_path / "file" / "plans").tuning(60) as store:
        assert store.find(KERNELS, SUBJECT) is None
        store.save(KERNELS, SUBJECT, RECORD)
    assert "Cannot write to" in caplog.text


def find_while_tuning(folder, subject, patience_seconds=60):
    with store_in(folder).tuning(patience_seconds) as store:
        return store.find(WINNERS, subject)


def test_a_tuning_waits_for_another_ones_records_but_only_on_a_miss_and_only_so_long(tmp_path, caplog):
    caplog.set_level(logging.INFO, "gpu")
    with ThreadPoolExecutor(1) as pool:
        with store_in(tmp_path / "new").tuning(60) as first:
            assert first.find(WINNERS, "early") is None
            first.save(WINNERS, "early", ("a",))
            assert pool.submit(find_while_tuning, first.folder, "early").result() == ("a",)
            assert "Waiting" not in caplog.text
            second = pool.submit(find_while_tuning, first.folder, "late")
            wait_for(lambda: "Waiting for another process" in caplog.text)
            assert find_while_tuning(first.folder, "late", patience_seconds=0.1) is None
            first.save(WINNERS, "late", ("b",))
        assert second.result() == ("b",)


WRITER = """
import itertools, pathlib, sys
from gpu.plan.store import WINNERS, PlanStore
store = PlanStore(pathlib.Path(sys.argv[1]), "a GPU", {})
for turn in itertools.count():
    store.save(WINNERS, "shared", (sys.argv[2],) * 5000)
"""


def test_two_writers_and_a_kill_never_leave_half_a_record(tmp_path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, name]) for name in "ab"]
    seen, deadline = [], time.monotonic() + 60
    try:
        while (len(set(seen)) < 2 or len(seen) < 200) and time.monotonic() < deadline:
            seen += [tuple(json.loads(path.read_text())["value"]) for path in tmp_path.glob("*.json")]
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    seen.append(PlanStore(tmp_path, "a GPU", {}).find(WINNERS, "shared"))
    assert set(seen) == {("a",) * 5000, ("b",) * 5000}
