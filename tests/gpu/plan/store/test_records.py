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
from gpu.kernels.fusions import Shortcut
from gpu.kernels.launch import H100
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, ConvTypes
from gpu.plan.l2.policy import L2Scheme, L2Share, L2Trial, L2Window, SchemeResult
from gpu.plan.store.keys import kernels_key
from gpu.plan.store.records import (
    L2_RESULTS,
    PROFILES,
    REPLAYS,
    TUNED_MODELS,
    WINNERS,
    PlanStore,
    RecordKey,
)
from gpu.providers.interface import Candidate, Target
from tests.servers import wait_for

SAMPLES = Path(__file__).parents[3] / "samples"
SAMPLE = SAMPLES / "plan-store-v2"
PROBLEM = ConvProblem(ConvTypes.uniform(Math.FP16), Shape(8, 64, 56, 56), 256, Window()).fusing(
    Shortcut(Shape(8, 64, 56, 56), 1)
)
RECORD = (
    Candidate("triton", "fast", math="fp16", workspace_bytes=0, time_us=9.5, error=0.0004),
    Candidate("cudnn", "eng1", "wrong_result", "an element is off by 2"),
)
SCHEME = L2Scheme("both", 4096, (L2Share("net", L2Window(3072, 1.0), 1024),))
TRIAL = L2Trial("net", 1, "swept", 10.0, 9.0, 0.1, 0.08, 0.11, 20)


def key_of(problem):
    """A problem's key without its launches, so that the samples outlive every change to a kernel."""
    return replace(kernels_key(problem, Target(H100)), launches=())


def plain_key(kind, subject):
    return RecordKey(kind, subject, version_1_subject=lambda: subject)


KEY = key_of(PROBLEM)
RECORDS = [
    (KEY, RECORD),
    (plain_key(WINNERS, {"steps": 1}), ("fast",)),
    (plain_key(REPLAYS, {"steps": 1}), 1000),
    (plain_key(L2_RESULTS, {"schemes": 1}), (SchemeResult(SCHEME, (TRIAL,), True),)),
    (plain_key(PROFILES, {"steps": 2}), (3.5, 0.0)),
]
KINDS = [key.kind.name for key, _ in RECORDS]


def store_in(folder, **changes):
    return replace(PlanStore(folder, "a GPU", {"triton": "3.6.0", "compiler": "1"}), **changes)


@pytest.mark.parametrize(("key", "value"), RECORDS, ids=KINDS)
def test_a_version_1_store_opens_whole(key, value):
    assert store_in(SAMPLES / "plan-store-v1", frozen=True).outdated(key) == value


@pytest.mark.parametrize(
    ("key", "value"), [*RECORDS, (RecordKey(TUNED_MODELS, {"shape": "1x8"}), "net")], ids=[*KINDS, "model"]
)
def test_a_version_2_store_opens_whole(key, value):
    assert store_in(SAMPLE, frozen=True).find(key) == value


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"gpu": "another GPU"}, KEY),
        ({"toolchain": {"triton": "3.7.0", "compiler": "1"}}, KEY),
        ({}, kernels_key(PROBLEM, Target(H100))),
        ({}, key_of(replace(PROBLEM, types=ConvTypes.uniform(Math.BF16)))),
        ({}, key_of(replace(PROBLEM, activation="relu"))),
    ],
    ids=["GPU", "Triton", "kernels", "types", "activation"],
)
def test_a_record_answers_for_its_own_key_alone(changes, key):
    assert store_in(SAMPLE, **changes).find(key) is None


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
        store_in(tmp_path, frozen=True).find(KEY)
    with caplog.at_level(logging.WARNING):
        assert store_in(tmp_path).find(KEY) is None
    assert f"{path} is damaged" in caplog.text
    store_in(tmp_path).save(KEY, RECORD)
    assert store_in(tmp_path).find(KEY) == RECORD


def test_a_store_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    with store_in(tmp_path / "file" / "plans").tuning(60) as store:
        assert store.find(KEY) is None
        store.save(KEY, RECORD)
    assert "Cannot write to" in caplog.text


def find_while_tuning(folder, subject, timeout_seconds=60):
    with store_in(folder).tuning(timeout_seconds) as store:
        return store.find(RecordKey(WINNERS, subject))


def test_a_tuning_waits_for_another_ones_records_but_only_on_a_miss_and_only_so_long(tmp_path, caplog):
    caplog.set_level(logging.INFO, "gpu")
    with ThreadPoolExecutor(1) as pool:
        with store_in(tmp_path / "new").tuning(60) as first:
            assert first.find(RecordKey(WINNERS, "early")) is None
            first.save(RecordKey(WINNERS, "early"), ("a",))
            assert pool.submit(find_while_tuning, first.folder, "early").result() == ("a",)
            assert "Waiting" not in caplog.text
            second = pool.submit(find_while_tuning, first.folder, "late")
            wait_for(lambda: "Waiting for another process" in caplog.text)
            assert find_while_tuning(first.folder, "late", timeout_seconds=0.1) is None
            first.save(RecordKey(WINNERS, "late"), ("b",))
        assert second.result() == ("b",)


WRITER = """
import itertools, pathlib, sys
from gpu.plan.store.records import RecordKey, WINNERS, PlanStore
store = PlanStore(pathlib.Path(sys.argv[1]), "a GPU", {})
for turn in itertools.count():
    store.save(RecordKey(WINNERS, "shared"), (sys.argv[2],) * 5000)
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
    seen.append(PlanStore(tmp_path, "a GPU", {}).find(RecordKey(WINNERS, "shared")))
    assert set(seen) == {("a",) * 5000, ("b",) * 5000}
