import pytest

from gpu.plan import fusion
from tests.devices import assert_matches_reference, loaded, tasks_of
from tests.onnx_models import Builder, bottlenecks


def steps_of(device, model, **options):
    with loaded(device, model, [1], "fp16", **options) as (_, plan):
        return [step.convolutions for step in plan.programs[0].steps]


def test_the_heuristic_fuses_the_stem_the_shortcut_the_chain_and_the_head(device):
    if device.chip.arch != 90:
        pytest.skip("only Hopper has rules for fusing layers")
    assert steps_of(device, bottlenecks()) == [
        ("stem",), ("reduce0",), ("middle0",), ("projection", "expand0", "reduce1"),
        ("middle1",), ("expand1",), ("classifier",),
    ]  # fmt: skip


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_a_fused_network_matches_onnx_runtime(device, precision):
    assert_matches_reference(device, bottlenecks(), precision, batch=3)


def test_denying_a_fused_kernel_brings_its_layers_back(interpreter):
    steps = steps_of(interpreter, bottlenecks(), deny=("chain_*", "stem_*", "planar_*"))
    assert steps[:3] == [(), ("stem",), ()]
    assert ("projection", "expand0") in steps


def test_a_tensor_that_another_step_reads_is_not_fused_away():
    b = Builder()
    x = b.input("N", 16, 4, 4)
    projection = b.conv(x, 16, 16, 1, name="projection")
    model = b.model(b.Add(b.conv(b.Relu(x), 16, 16, name="last"), projection), projection)
    tasks = tasks_of(model)
    assert all(len(starts) == 1 for starts in fusion.fusion_options(tasks))


def test_the_cover_takes_a_fusion_only_where_it_is_cheaper():
    tasks = tasks_of(bottlenecks())
    costs = {1: 1, 2: 1.9, 3: 3.1}
    cover = fusion.cheapest_cover(fusion.fusion_options(tasks), lambda task: costs[len(task.nodes)])
    assert [node for task in cover for node in task.nodes] == [task.main.name for task in tasks]
    assert sorted(len(task.nodes) for task in cover if len(task.nodes) > 1) == [2, 2, 2]
