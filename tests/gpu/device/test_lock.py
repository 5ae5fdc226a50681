import time
from concurrent.futures import ThreadPoolExecutor

from gpu.device.lock import DeviceLock


def test_a_thread_that_always_wants_the_lock_lets_a_waiting_one_in():
    lock, order = DeviceLock(), []

    def wait_and_note():
        with lock:
            order.append("waiting")

    with ThreadPoolExecutor(1) as pool:
        with lock, lock:
            pool.submit(wait_and_note)
            time.sleep(0.3)
            order.append("first")
        with lock:
            order.append("again")
    assert order == ["first", "waiting", "again"]
