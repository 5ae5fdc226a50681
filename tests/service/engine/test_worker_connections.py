"""Real sockets, with the test in the place of the lane and of a worker."""

import queue
import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from service.engine.worker_connections import Switchboard
from service.ipc import wire
from service.ipc.children import Chute

REQUEST = wire.Infer(7, 0, 1, {}, {})


@pytest.fixture(params=[0, 0.002], ids=["sleeping", "spinning"])
def wired(request):
    """The switchboard, a worker's socket, and each request with the thread that read it."""
    (near, far), (worker, engine) = socket.socketpair(type=socket.SOCK_SEQPACKET), socket.socketpair()
    switchboard, read = Switchboard(Chute(far), np.zeros(1).data, print, request.param), queue.Queue()
    requests = SimpleNamespace(submit=lambda order: read.put((order, threading.current_thread())))
    with near, far, worker, switchboard.running(requests):
        with engine:
            Chute(near).put(engine)
        switchboard.wait(None)
        yield switchboard, worker, read
    switchboard.close()


def test_a_lane_that_waits_reads_a_request_itself(wired):
    switchboard, worker, read = wired
    threading.Timer(0.1, worker.sendall, [wire.encode_order(REQUEST)]).start()
    switchboard.wait(None)
    assert read.get_nowait() == (REQUEST, threading.current_thread())


def test_requests_are_read_and_large_replies_sent_while_the_lane_is_busy(wired):
    switchboard, worker, read = wired
    worker.sendall(wire.encode_order(REQUEST))
    assert read.get(timeout=30)[0] == REQUEST
    y, decoder = np.arange(1 << 20), wire.Decoder()
    switchboard.reply([wire.Reply(REQUEST.id, "ok", outputs={"y": y})])
    worker.settimeout(30)
    while not (replies := decoder.replies(worker.recv(1 << 20))):
        pass
    np.testing.assert_array_equal(replies[0].outputs["y"], y)


def test_a_wake_is_not_lost_while_the_lane_is_busy(wired):
    switchboard, worker, read = wired
    switchboard.wake()
    worker.sendall(wire.encode_order(REQUEST))
    read.get(timeout=30)
    (lane := threading.Thread(target=switchboard.wait, args=[None], daemon=True)).start()
    lane.join(30)
    assert not lane.is_alive()
