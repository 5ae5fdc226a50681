import numpy as np
import onnx
import pytest

from gpu.graph.dynamic_batch import with_dynamic_batch
from gpu.graph.host import HostModel
from gpu.graph.onnx_file import signature
from gpu.graph.probe import probe_model
from tests.devices import run
from tests.onnx_models import Builder, reference, relative_error


def ints(*values):
    return np.array(values, np.int64)


def heads_after_tokens(b, x):
    """As in MultiheadAttention: rows follow the tokens, and merge with the heads and then with the tokens."""
    tokens = b.Transpose(b.Reshape(x, ints(1, 4, 16)), perm=[2, 0, 1])
    heads = b.Transpose(b.Reshape(tokens, ints(16, 2, 2)), perm=[1, 0, 2])
    mixed = b.MatMul(b.Softmax(b.MatMul(heads, b.Transpose(heads, perm=[0, 2, 1]))), heads)
    flat = b.Gemm(b.Reshape(b.Transpose(mixed, perm=[1, 0, 2]), ints(16, 4)), b.normal(4, 4))
    return b.Transpose(b.Reshape(flat, ints(16, 1, 4)), perm=[1, 0, 2])


def windows(b, x):
    tiles = b.Reshape(
        b.Transpose(b.Reshape(x, ints(1, 4, 2, 2, 2, 2)), perm=[0, 2, 4, 3, 5, 1]), ints(4, 4, 4)
    )
    return b.Reshape(b.Softmax(b.Expand(tiles, ints(4, 4, 4)), axis=1), ints(1, 64))


def recurrent(b, x):
    steps, zeros = b.Transpose(b.Reshape(x, ints(1, 4, 16)), perm=[2, 0, 1]), np.full((1, 1, 3), 0.1)
    states = b.GRU(steps, b.normal(1, 9, 4), b.normal(1, 9, 3), "", "", zeros, hidden_size=3)
    return b.Relu(b.Transpose(b.Squeeze(states, ints(1)), perm=[1, 0, 2]))


REWRITTEN = {
    "nothing baked in": lambda b, x: b.Flatten(b.conv(x, 4, 8)),
    "a flattening reshape": lambda b, x: b.Reshape(x, ints(1, -1)),
    "a channel shuffle": lambda b, x: b.Reshape(
        b.Transpose(b.Reshape(x, ints(1, 2, 2, 4, 4)), perm=[0, 2, 1, 3, 4]), ints(1, 4, 4, 4)
    ),
    "a resize to sizes": lambda b, x: b.Resize(x, "", "", ints(1, 4, 6, 7), mode="linear"),
    "a resize to its own shape, doubled": lambda b, x: b.Resize(
        x, "", "", b.Mul(b.Shape(x), ints(1, 1, 2, 2))
    ),
    "a class token": lambda b, x: b.Concat(b.normal(1, 1, 16), b.Reshape(x, ints(1, 4, 16)), axis=1),
    "a slice that names every axis": lambda b, x: b.Slice(x, ints(0, 1, 0, 0), ints(1, 3, 4, 2)),
    "a constant grid": lambda b, x: b.GridSample(x, b.normal(1, 3, 3, 2) / 2),
    "as_strided": lambda b, x: b.Gather(b.Reshape(x, ints(-1)), np.arange(0, 64, 2).reshape(1, 2, 16)),
    "divided by its size": lambda b, x: b.Div(x, b.Cast(b.Size(x), to=onnx.TensorProto.FLOAT)),
    "heads after tokens": heads_after_tokens,
    "windows": windows,
    "an initial state": recurrent,
}
KEPT = {
    "scaled by its peak": lambda b, x: b.Div(x, b.ReduceMax(x)),
    "a softmax over everything": lambda b, x: b.Reshape(
        b.Softmax(b.Reshape(x, ints(-1)), axis=0), ints(1, -1)
    ),
    "a running sum over everything": lambda b, x: b.Reshape(
        b.CumSum(b.Reshape(x, ints(-1)), ints(0)[0]), ints(1, -1)
    ),
    "an output with no batch axis": lambda b, x: b.Squeeze(x, ints(0)),
    "its first row": lambda b, x: b.Gather(x, np.array(0)),
    "a shape that depends on the data": lambda b, x: b.Cast(b.NonZero(x), to=onnx.TensorProto.FLOAT),
    "stacked with its mirror image": lambda b, x: b.Concat(x, b.Neg(x), axis=0),
}


def exported(case):
    b = Builder()
    return b.model(b.Identity(case(b, b.input(1, 4, 4, 4)), name="y"))


@pytest.mark.parametrize("case", REWRITTEN)
def test_a_rewritten_file_gives_each_row_what_the_file_gives_it(device, case):
    model, x = exported(REWRITTEN[case]), np.random.default_rng(0).standard_normal((2, 4, 4, 4), "float32")
    rewritten = with_dynamic_batch(model).model
    expected = np.concatenate([reference(model, {"x": row[None]})["y"] for row in x])
    assert probe_model(HostModel(rewritten, 1), signature(rewritten)).mergeable
    assert relative_error(run(device, rewritten, {"x": x})["y"], expected) < 1e-5


@pytest.mark.parametrize("case", KEPT)
def test_a_file_that_would_mix_rows_is_not_merged(case):
    found = with_dynamic_batch(exported(KEPT[case]))
    assert not (found and probe_model(HostModel(found.model, 1), signature(found.model)).mergeable)


@pytest.mark.parametrize("dims", [("N", 4), (2, 4), (1, "L"), ()])
def test_only_fixed_shapes_of_one_row_are_rewritten(dims):
    b = Builder()
    assert with_dynamic_batch(b.model(b.Relu(b.input(*dims)))) is None
