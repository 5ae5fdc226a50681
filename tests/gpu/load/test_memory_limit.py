"""The memory limit."""

import re

import pytest

from gpu.errors import ModelError, OutOfMemoryError
from gpu.kernels.precision import Precision
from gpu.load.memory_limit import fit_memory_limit
from gpu.plan.budget import PAGE_BYTES, Concessions, MemoryRequirement, footprint
from gpu.plan.planner import ModelRequest, plan_model
from gpu.progress import silent
from gpu.providers.limits import Limits
from tests.devices import network_of, session_of
from tests.onnx_models import Builder, perceptron, random_inputs, reference, relative_error, skip_network

MIB = 1 << 20


def wide(name, side=128):
    """In fp32 a row of the default side needs 4 MiB of activations, and as much again to stage them."""
    b = Builder()
    model = b.model(b.Relu(b.input("N", 32, side, side), name="y"))
    return ModelRequest(name, network_of(model, [1, 2, 4, 8]), Precision.FP32)


def deep():
    """Its sums are split through a workspace of more than a page."""
    b = Builder()
    model = b.model(b.conv(b.input("N", 1024, 14, 14), 1024, 512, name="y"))
    return ModelRequest("deep", network_of(model, [1, 2]), Precision.FP16)


@pytest.fixture
def within(interpreter):
    def plan(requests, limit_bytes, others=()):
        planners = [lambda request, limits: plan_model(request, interpreter.target(limits))]
        models = fit_memory_limit(planners, requests, Limits(), others, limit_bytes)
        return models, footprint([*others, *(model.memory for model in models)])

    return plan


def test_a_limit_that_is_met_changes_nothing(within):
    [free], memory = within([deep()], None)
    [fitted], _ = within([deep()], memory.total_bytes)
    assert (fitted.memory, fitted.concessions) == (free.memory, Concessions())


def test_workspace_goes_before_any_bucket(within):
    _, memory = within([deep()], None)
    assert memory.workspace_bytes > PAGE_BYTES
    [fitted], smaller = within([deep()], memory.total_bytes - 1)
    assert smaller.total_bytes < memory.total_bytes
    assert fitted.concessions.buckets == ()
    assert smaller.workspace_bytes <= fitted.concessions.workspace_bytes < memory.workspace_bytes


@pytest.mark.parametrize(
    ("mebibytes", "lost"), [(71, ()), (70, (8,)), (39, (8,)), (38, (4, 8)), (15, (2, 4, 8))]
)
def test_the_largest_buckets_go_one_by_one(within, mebibytes, lost):
    [fitted], memory = within([wide("a")], mebibytes * MIB)
    assert fitted.concessions == Concessions(None, lost)
    assert [program.batch for program in fitted.programs] == [n for n in (1, 2, 4, 8) if n not in lost]
    assert memory.total_bytes <= mebibytes * MIB


def test_only_the_model_that_sizes_the_shared_arena_gives_anything_up(within):
    (small, large), _ = within([wide("small", 32), wide("large")], 41 * MIB)
    assert (small.concessions.buckets, large.concessions.buckets) == ((), (8,))


def test_a_newcomer_uses_the_arena_that_is_there_and_takes_nothing_from_the_others(within):
    others = [MemoryRequirement(weight_bytes=10 * MIB, activation_bytes=16 * MIB)]
    [fitted], _ = within([wide("a")], 51 * MIB, others)
    assert fitted.concessions.buckets == (8,)


def test_a_model_that_cannot_fit_names_a_limit_that_is_just_enough(within):
    with pytest.raises(ModelError, match="too low for deep") as refusal:
        within([deep()], MIB)
    needed = int(re.search(r"at least (\d+) MiB", str(refusal.value))[1]) * MIB
    assert within([deep()], needed)[1].total_bytes <= needed
    with pytest.raises(ModelError):
        within([deep()], needed - MIB)


def test_a_later_shape_over_the_limit_is_refused_and_an_evicted_one_frees_its_arena(device):
    network = network_of(model := skip_network(), [1], [((1, 3, 2, 2),)])
    with session_of(device, network, "tf32", memory_limit=24 * MIB, max_shapes=1) as session:
        instance = session.instances["model"]
        with pytest.raises(OutOfMemoryError, match="over --memory-limit"):
            instance.plan_shape(((1, 3, 1024, 1024),))
        instance.keep(instance.plan_shape(((1, 3, 256, 256),)))
        assert session.context.activation_arena.nbytes > PAGE_BYTES
        instance.keep(late := instance.plan_shape(((1, 3, 4, 4),)))
        assert session.context.activation_arena.nbytes <= PAGE_BYTES
        inputs = {"x": random_inputs(model, 4)["x"][:1]}
        assert relative_error(late.loaded.infer(inputs)["y"], reference(model, inputs)["y"]) < 5e-3


def test_a_reload_that_would_pass_the_limit_for_a_while_is_refused(device):
    network = network_of(perceptron((1024, 1024)))
    with session_of(device, network, "tf32", memory_limit=15 * MIB, deny=("eng*",)) as session:
        with pytest.raises(ModelError, match="while the version that it replaces"):
            session.add(
                [ModelRequest("model", network, Precision.TF32)], silent, [session.instances["model"]]
            )
        assert session.memory.fits
