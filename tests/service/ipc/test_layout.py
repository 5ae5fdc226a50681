import os
from pathlib import Path

import pytest

from service.config.settings import Settings
from service.ipc.layout import ServerLayout, default_workers, usable_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"pod/cpu.max": "250000 100000", "pod/own/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in {"../../../proc/self/cgroup": "0::/pod/own", **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("device", "gpus"), [("auto", (0,)), ("cuda:2,0,2", (2, 0, 2)), ("cpu", ())])
def test_each_engine_starts_the_driver_on_its_own_gpu(monkeypatch, device, gpus):
    settings = Settings(device=device)
    monkeypatch.setattr(Path, "exists", lambda path: path.name == "nvidiactl")
    assert ServerLayout.of(settings).gpus == gpus


def test_there_is_always_a_worker_and_never_more_than_an_engine_can_use():
    assert [default_workers(cores, 1, has_gpu=True) for cores in (1, 16, 200)] == [1, 14, 14]
