"""The Server-Timing header."""

import time

from tests.servers import serving
from tests.service.supervisor.test_model_control import ONES, put


def test_the_phases_add_up_and_the_queue_shows_a_batchs_delay(tmp_path):
    with serving(f"m={put(tmp_path, 'm', 1)}", "--device", "cpu", "--max-batch-delay", "200ms") as server:
        started = time.perf_counter()
        header = server.infer("m", ONES).headers["server-timing"]
        elapsed_ms = 1e3 * (time.perf_counter() - started)
        assert "server-timing" not in server.http.get("/v2/models/m").headers
    phases = {name: float(ms) for name, ms in (each.split(";dur=") for each in header.split(", "))}
    total = phases.pop("total")
    assert list(phases) == ["read", "prepare", "queue", "compute"]
    assert (phases["queue"] >= 200, phases["compute"] > 0) == (True, True)
    assert sum(phases.values()) <= total <= elapsed_ms
