"""Real sockets, with the test in the place of the scheduler and of a worker."""

import queue
import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from service.engine.worker_connections import WorkerConnections
from service.ipc import wire
from service.ipc.children import SocketPasser

REQUEST = wire.Infer(7, 0, 1, {}, {})


@pytest.fixture(params=[0, 0.002], ids=["sleeping", "spinning"])
def wired(request):
    """The engine's connections, a worker's socket, and each request with the thread that read it."""
    (near, far), (worker, engine) = socket.socketpair(type=socket.SOCK_SEQPACKET), socket.socketpair()
    connections = WorkerConnections(SocketPasser(far), np.zeros(1).data, print, request.param)
    read = queue.Queue()
    requests = SimpleNamespace(submit=lambda message: read.put((message, threading.current_thread())))
    with near, far, worker, connections.running(requests):
        with engine:
            SocketPasser(near).send(engine)
        connections.wait(None)
        yield connections, worker, read
    connections.close()


def test_a_scheduler_that_waits_reads_a_request_itself(wired):
    connections, worker, read = wired
    threading.Timer(0.1, worker.sendall, [wire.encode_request(REQUEST)]).start()
    connections.wait(None)
    assert read.get_nowait() == (REQUEST, threading.current_thread())


def test_requests_are_read_and_large_replies_sent_while_the_scheduler_is_busy(wired):
    connections, worker, read = wired
    worker.sendall(wire.encode_request(REQUEST))
    assert read.get(timeout=30)[0] == REQUEST
    y, decoder = np.arange(1 << 20), wire.FrameDecoder()
    connections.reply([wire.Reply(REQUEST.id, "ok", outputs={"y": y})])
    worker.settimeout(30)
    while not (replies := decoder.replies(worker.recv(1 << 20))):
        pass
    np.testing.assert_array_equal(replies[0].outputs["y"], y)


def test_a_wake_is_not_lost_while_the_scheduler_is_busy(wired):
    connections, worker, read = wired
    connections.wake()
    worker.sendall(wire.encode_request(REQUEST))
    read.get(timeout=30)
    (scheduler := threading.Thread(target=connections.wait, args=[None], daemon=True)).start()
    scheduler.join(30)
    assert not scheduler.is_alive()
