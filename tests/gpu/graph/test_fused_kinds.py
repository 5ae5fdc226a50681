"""Kinds of layer that become fewer steps. Each is held to ONNX Runtime's result, and to its steps."""

import numpy as np
import pytest

from gpu.graph.operators import resize
from gpu.graph.passes import pools
from gpu.kernels.fusions import InputFormula, Interleave
from tests.devices import assert_matches_reference, network_of, plan_of, run
from tests.onnx_models import Builder, reference

precisions = pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])


def inner_steps(device, model, precision, **options):
    """The steps between the input's conversion and the output's."""
    return assert_matches_reference(device, model, precision, **options)[1:-1]


def algorithms(steps):
    return ["conv" if step.convolutions else step.choice.algorithm for step in steps]


def as_operator(b, x, channels):
    y = b.LayerNormalization(b.Transpose(x, perm=[0, 2, 3, 1]), b.normal(channels), b.normal(channels))
    return b.Transpose(y, perm=[0, 3, 1, 2])


def spelled_out(b, x, channels):
    centred = b.Sub(x, b.ReduceMean(x, axes=[1]))
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, np.array(2.0)), axes=[1]), np.array(1e-6)))
    return b.Add(b.Mul(b.Div(centred, deviation), b.normal(channels, 1, 1)), b.normal(channels, 1, 1))


def by_the_peak(b, x, channels):
    return b.Div(x, b.ReduceMax(b.Abs(x), axes=[1]))


@precisions
@pytest.mark.parametrize("norm", [as_operator, spelled_out, by_the_peak])
def test_a_norm_over_the_channels_is_one_kernel_of_the_narrow_type(device, norm, precision):
    b = Builder()
    model = b.model(b.conv(norm(b, b.conv(b.input("N", 8, 3, 5), 8, 24), 24), 24, 8))
    steps = inner_steps(device, model, precision)
    assert algorithms(steps) == ["conv", "rowwise", "conv"]
    assert steps[1].problem.operands()["y"].dtype == steps[0].problem.operands()["y"].dtype


def attention(tokens, head, scores=lambda b, x: x, weights=lambda b, x: x, factor=None):
    b = Builder()
    qkv = b.MatMul(b.input("N", tokens, 16), b.normal(16, 6 * head) / 6)
    qkv = b.Transpose(b.Reshape(qkv, np.array([0, tokens, 3, 2, head])), perm=[2, 0, 3, 1, 4])
    q, k, v = (b.Gather(qkv, np.array(index)) for index in range(3))
    k = b.Transpose(k, perm=[0, 1, 3, 2])
    q, k = (b.Mul(x, np.array(factor)) for x in (q, k)) if factor else (q, k)
    y = b.MatMul(weights(b, b.Softmax(scores(b, b.MatMul(q, k)))), v)
    y = b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), np.array([0, tokens, -1]))
    return b.model(b.MatMul(y, b.normal(2 * head, 8), name="y"))


def without_nan(b, x):
    return b.Where(b.IsNaN(x), np.array(0.0), x)


ATTENTIONS = {
    "scaled inputs": attention(70, 12, factor=0.5),
    "biased": attention(9, 16, lambda b, x: b.Add(b.Div(x, np.array(3.0)), b.normal(2, 9, 9))),
    "a row all masked": attention(
        5, 8, lambda b, x: b.Add(x, np.where(np.tri(5, k=-1), 0, -np.inf)), without_nan
    ),
}


@precisions
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention_is_one_kernel_between_its_projections(device, kind, precision):
    names = algorithms(assert_matches_reference(device, ATTENTIONS[kind], precision))
    assert names[names.index("conv") :][:3] == ["conv", "attention", "conv"]


def test_nan_in_one_image_reaches_its_attention_alone(device):
    model, x = ATTENTIONS["biased"], np.ones((2, 9, 16), "float32")
    x[1, 4, 0] = np.nan
    np.testing.assert_allclose(run(device, model, {"x": x})["y"], reference(model, {"x": x})["y"], 1e-4, 1e-4)


@precisions
def test_a_dense_block_copies_nothing_and_normalises_as_it_loads(device, precision):
    b = Builder()
    parts = [b.conv(b.input("N", 8, 4, 5), 8, 16)]
    for channels in (16, 24, 32):
        x = b.Relu(b.norm(b.Concat(*parts, axis=1), channels))
        parts.append(b.conv(b.Relu(b.conv(x, channels, 16, 1)), 16, 8))
    steps = inner_steps(device, b.model(b.conv(b.Concat(*parts, axis=1), 40, 8)), precision)
    assert algorithms(steps) == ["conv"] * 8
    assert sum(step.problem.has(InputFormula) for step in steps) == 3


@precisions
@pytest.mark.parametrize(("channels", "size", "pad"), [(8, 2, 0), (3, 4, 1), (16, 3, 1)])
def test_a_transposed_convolution_stores_its_phases_in_place(device, precision, channels, size, pad):
    b = Builder()
    x = b.conv(b.input("N", 8, 3, 4), 8, 8)
    x = b.ConvTranspose(
        x, b.normal(8, channels, size, size) / 4, b.normal(channels), strides=[2, 2], pads=[pad] * 4
    )
    steps = inner_steps(device, b.model(b.PRelu(b.norm(x, channels), b.normal(channels, 1, 1))), precision)
    assert algorithms(steps) == ["conv", "conv"]
    assert steps[1].problem.has(Interleave)


@precisions
@pytest.mark.parametrize("size", [1, 3, 5])
def test_a_nearest_doubling_is_folded_into_the_next_convolution(device, precision, size):
    b = Builder()
    x = b.input("N", 8, 6, 8)
    large, small = b.conv(x, 8, 16), b.conv(x, 8, 8, 3, 2)
    doubled = b.Resize(
        small, "", np.array([1.0, 1, 2, 2]), coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
    model = b.model(b.Relu(b.Add(b.conv(b.conv(doubled, 8, 16, size), 16, 16, 1), large)))
    assert set(algorithms(inner_steps(device, model, precision))) == {"conv"}


def branches(width=64):
    b = Builder()
    x = b.input("N", width, 4, 4)
    for _ in range(2):
        ends = [b.conv(b.Relu(b.conv(x, width, 16, size)), 16, width // 4) for size in (1, 3, 3)]
        x = b.Concat(
            *ends, b.conv(b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), width, width // 4, 1), axis=1
        )
    return b.model(x)


def test_independent_branches_run_side_by_side(device):
    steps = inner_steps(device, branches(), "fp16")
    assert sum(step.after == (0,) for step in steps) == 4


def test_steps_that_may_overlap_share_no_workspace_or_counters():
    [program] = plan_of(network_of(branches(512))).programs
    before = []
    for step in program.steps:
        before.append({*step.after}.union(*(before[index] for index in step.after)))
    split = [(index, step) for index, step in enumerate(program.steps) if step.choice.workspace_bytes]
    pairs = [(a, b) for i, a in split for j, b in split if i < j and i not in before[j]]
    assert pairs
    for pair in pairs:
        low, high = sorted(pair, key=lambda step: step.workspace_offset)
        assert low.workspace_offset + low.choice.workspace_bytes <= high.workspace_offset
        assert low.buffers["arrivals"].offset != high.buffers["arrivals"].offset


def test_patches_that_several_reshapes_unfold_take_one_copy(device):
    b = Builder()
    x = b.Reshape(b.conv(b.input("N", 8, 4, 6), 8, 16), np.array([-1, 2, 3, 2]))
    x = b.Reshape(b.Transpose(x, perm=[0, 2, 1, 3]), np.array([-1, 16, 6, 4]))
    x = b.Reshape(b.Transpose(x, perm=[0, 3, 2, 1]), np.array([-1, 6, 16]))
    steps = assert_matches_reference(device, b.model(b.MatMul(x, b.normal(16, 8))), "fp16")
    assert algorithms(steps[1:4]) == ["conv", "copy", "conv"]


@precisions
@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_an_average_pool_moves_behind_the_reduction_that_reads_it(
    device, monkeypatch, precision, count_include_pad
):
    monkeypatch.setattr(pools, "_MIN_POOLED_ELEMENTS", 0)
    b = Builder()
    x = b.conv(b.input("N", 8, 4, 5), 8, 32)
    x = b.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=count_include_pad)
    steps = inner_steps(device, b.model(b.conv(b.Relu(b.norm(b.conv(x, 32, 8, 1), 8)), 8, 8)), precision)
    assert [step.problem.x.c for step in steps if step.op_type == "AveragePool"] == [8]


def test_class_scores_are_enlarged_one_axis_at_a_time(device, monkeypatch):
    monkeypatch.setattr(resize, "_MIN_SEPARATED_ELEMENTS", 0)
    b = Builder()
    y = b.Resize(b.conv(b.input("N", 8, 3, 5), 8, 21, 1), "", np.array([1.0, 1, 4, 4]), mode="linear")
    steps = assert_matches_reference(device, b.model(y), "fp32")
    assert [step.problem.operands()["y"].dims[2:] for step in steps[-2:]] == [(3, 20), (12, 20)]


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_a_stem_writes_into_a_slice_of_a_concat(device, precision):
    b = Builder()
    x = b.MaxPool(
        b.Relu(b.conv(b.input("N", 3, 12, 12), 3, 16, 7, 2)),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
    )
    steps = assert_matches_reference(
        device, b.model(b.conv(b.Concat(x, b.conv(x, 16, 8), axis=1), 24, 8)), precision
    )
    if device.chip.arch == 90:
        assert (steps[0].choice.algorithm[:4], len(steps)) == ("stem", 4)
