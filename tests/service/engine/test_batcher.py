from service.engine.batcher import Batcher, BatchLimits
from service.ipc.memory import SharedTensor
from service.ipc.wire import Infer


def batcher_with(*rows, delay=0):
    batcher = Batcher()
    for model in "ab":
        batcher.open(model, BatchLimits(8, delay))
    for index, count in enumerate(rows):
        batcher.add(Infer(index, "a", count, {}, {}), now=0)
    return batcher


def drain(batcher, now=0):
    return [
        [(part.request.id, part.start, part.stop) for part in batch]
        for batch in iter(lambda: batcher.take(now), [])
    ]


def test_requests_are_merged_in_order_while_they_fit():
    assert drain(batcher_with(3, 4, 2, 1)) == [[(0, 0, 3), (1, 0, 4)], [(2, 0, 2), (3, 0, 1)]]


def test_a_large_request_is_split_and_its_tail_is_shared():
    assert drain(batcher_with(19, 2)) == [[(0, 0, 8)], [(0, 8, 16)], [(0, 16, 19), (1, 0, 2)]]


def test_a_request_without_independent_rows_runs_alone_and_at_once():
    assert drain(batcher_with(None, None, delay=5)) == [[(0, 0, 1)], [(1, 0, 1)]]


def test_a_batch_waits_out_the_delay_unless_it_is_full():
    batcher = batcher_with(8, 1, delay=5)
    assert drain(batcher, now=4) == [[(0, 0, 8)]]
    assert batcher.next_deadline() == 5
    assert drain(batcher, now=5) == [[(1, 0, 1)]]
    assert batcher.next_deadline() is None


def test_the_model_that_has_waited_longest_goes_first():
    batcher = batcher_with()
    for index, model in enumerate("bab"):
        batcher.add(Infer(index, model, 8, {}, {}), now=index)
    assert drain(batcher, now=9) == [[(0, 0, 8)], [(1, 0, 8)], [(2, 0, 8)]]


def test_only_a_request_that_has_not_started_can_be_cancelled():
    batcher = batcher_with(9, 9)
    batcher.take(0)
    assert (batcher.cancel(0), batcher.cancel(1), batcher.cancel(7)) == (False, True, False)
    assert drain(batcher) == [[(0, 8, 9)]]


def of_width(index, width):
    return Infer(index, "a", 1, {"x": SharedTensor("float32", (1, width), 0, 4 * width)}, {})


def test_only_rows_of_one_shape_are_merged():
    batcher = batcher_with()
    for index, width in enumerate([5, 6, 5]):
        batcher.add(of_width(index, width), now=0)
    assert drain(batcher) == [[(0, 0, 1), (2, 0, 1)], [(1, 0, 1)]]


def test_a_shape_that_is_held_keeps_no_other_waiting():
    batcher = batcher_with()
    batcher.hold(of_width(9, 5))
    for index, width in enumerate([5, 6]):
        batcher.add(of_width(index, width), now=0)
    assert (drain(batcher), batcher.next_deadline()) == ([[(1, 0, 1)]], None)
    batcher.release(of_width(9, 5))
    assert drain(batcher) == [[(0, 0, 1)]]


def served_in_turn(batcher, seconds, batches):
    order = ""
    for _ in range(batches):
        order += (model := batcher.take(now=1)[0].request.model)
        batcher.charge(model, seconds[model])
    return order


def test_one_models_backlog_does_not_hold_up_another():
    batcher = batcher_with(800)
    assert served_in_turn(batcher, {"a": 1}, 3) == "aaa"
    batcher.add(Infer(1, "b", 1, {}, {}), now=1)
    assert served_in_turn(batcher, {"a": 1, "b": 1}, 2) == "ba"


def test_busy_models_get_equal_time_and_idle_time_is_not_saved_up():
    batcher = batcher_with(800)
    served_in_turn(batcher, {"a": 3}, 50)
    batcher.add(Infer(1, "b", 800, {}, {}), now=1)
    order = served_in_turn(batcher, {"a": 3, "b": 1}, 40)
    assert (order.count("a"), order.count("b")) == (10, 30)
    assert "bbbb" not in order


def test_a_request_of_very_many_rows_lets_others_go_between_its_batches():
    batches = drain(batcher_with(8000, 2))
    assert batches[:2] == [[(0, 0, 8)], [(1, 0, 2)]]
    assert [part[1] for batch in batches for part in batch if part[0] == 0] == list(range(0, 8000, 8))
