import tempfile

from service.ipc.counters import RESIDENT, WAITING, SharedCounters
from service.ipc.layout import MAX_MODELS, ServerLayout
from service.ipc.memory import SharedMemory


def test_a_reset_clears_a_processs_gauges_and_keeps_its_activity_for_the_workers_to_read():
    layout = ServerLayout(workers=1, engines=1, pool_bytes=0, heap_bytes=0, output_bytes=0)
    with tempfile.TemporaryFile() as file:
        file.truncate(layout.counter_bytes)
        counters = SharedCounters(SharedMemory(file.fileno()), layout)
    rows, heartbeats, activity = (
        [counters.row(slot, 1) for slot in (0, MAX_MODELS - 1)],
        counters.heartbeats(1),
        counters.activity(1),
    )
    for cells in (*rows, heartbeats, activity):
        for index in range(len(cells)):
            cells[index] = 1
    counters.reset_process(1)
    assert [[index for index, value in enumerate(row) if not value] for row in rows] == [
        [WAITING, RESIDENT]
    ] * 2
    assert (set(heartbeats), set(activity)) == ({0}, {1})
