"""Shapes that come after load."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpu.errors import InputError, OutOfMemoryError
from tests.devices import network_of, session_of
from tests.onnx_models import Builder, reference, relative_error, skip_network

FIRST = ((1, 3, 4, 4),)


def assert_right(model, program):
    inputs = {"x": np.random.default_rng(0).standard_normal(program.program.shapes[0], "float32")}
    assert relative_error(program.infer(inputs)["y"], reference(model, inputs)["y"]) < 5e-3


def test_the_cache_keeps_the_shapes_that_were_used_last_and_all_those_of_the_load(device):
    model, (a, b, c) = skip_network(), [((1, 3, 2, width),) for width in (2, 6, 8)]
    with session_of(device, network_of(model, [1], [FIRST]), "tf32", max_shapes=2) as session:
        instance = session.instances["model"]
        assert [instance.keep(instance.plan_shape(shapes)) for shapes in (a, b)] == [None, None]
        assert_right(model, instance.find(a))
        assert instance.keep(instance.plan_shape(c)) == b
        assert instance.find(b) is None
        for shapes in (FIRST, a, c):
            assert_right(model, instance.find(shapes))


def test_a_later_shape_shares_the_weights_and_brings_its_own_tables(device):
    with session_of(device, network_of(skip_network(), [1], [FIRST]), "fp16") as session:
        late = session.instances["model"].plan_shape(((1, 3, 6, 10),))
        late.resources.close()
    arenas = {role: place.arena for step in late.loaded.program.steps for role, place in step.buffers.items()}
    assert (arenas["w"], arenas["bias"], arenas["x.1"]) == ("weights", "weights", "constants")


def test_a_factor_that_depends_on_the_shape_is_not_taken_from_another_shapes_weights(device):
    b = Builder()
    x = b.input("N", 8, "T")
    length = b.Cast(b.Gather(b.Shape(x), np.array(2)), to=1)
    model = b.model(b.Div(b.Conv(x, b.normal(8, 8, 1), b.normal(8)), length, name="y"))
    with session_of(device, network_of(model, [1], [((1, 8, 4),)]), "tf32") as session:
        instance = session.instances["model"]
        instance.keep(instance.plan_shape(((1, 8, 9),)))
        assert_right(model, instance.find(((1, 8, 9),)))


def test_a_shape_is_planned_and_the_arena_grown_while_another_runs(device):
    model, side = skip_network(), 1024 if device.l2 else 16
    with (
        session_of(device, network_of(model, [1], [FIRST]), "tf32") as session,
        ThreadPoolExecutor(1) as planner,
    ):
        instance = session.instances["model"]
        before = session.context.activation_arena.nbytes
        future = planner.submit(instance.plan_shape, ((1, 3, side, side),))
        while not future.done():
            assert_right(model, instance.find(FIRST))
        instance.keep(future.result())
        assert session.context.activation_arena.nbytes > before
        for shapes in (((1, 3, side, side),), FIRST):
            assert_right(model, instance.find(shapes))


def test_a_shape_that_is_too_large_is_refused_and_the_rest_goes_on(interpreter):
    model = skip_network()
    with session_of(interpreter, network_of(model, [1], [FIRST]), "tf32") as session:
        instance = session.instances["model"]
        with pytest.raises(InputError, match="a tensor would have"):
            instance.plan_shape(((1, 3, 20000, 20000),))
        with pytest.raises(OutOfMemoryError):
            instance.plan_shape(((1, 3, 4000, 4000),))
        assert_right(model, instance.find(FIRST))


def test_an_arena_that_cannot_grow_keeps_what_it_has(device):
    with device.growable(16) as arena, device.stream() as stream:
        stream.write(arena.address, np.arange(4, dtype="int32"))
        with pytest.raises(OutOfMemoryError):
            arena.grow(1 << 42)
        arena.grow(8 << 20)
        stream.read(arena.address, kept := np.zeros(4, "int32"))
        stream.synchronize()
    assert kept.tolist() == [0, 1, 2, 3]
