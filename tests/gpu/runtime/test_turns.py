import time
from concurrent.futures import ThreadPoolExecutor

from gpu.runtime.turns import Turns


def test_a_thread_that_always_wants_the_next_turn_lets_a_waiting_one_in():
    turn, order = Turns(), []

    def wait_and_note():
        with turn:
            order.append("waiting")

    with ThreadPoolExecutor(1) as pool:
        with turn, turn:
            pool.submit(wait_and_note)
            time.sleep(0.3)
            order.append("first")
        with turn:
            order.append("again")
    assert order == ["first", "waiting", "again"]
