import math

import numpy as np
import onnx
import pytest

from gpu.graph.host import HostModel
from gpu.graph.onnx_file import signature
from gpu.graph.probe import distance, probe_model
from tests.onnx_models import Builder, recurrent_network, skip_network


def probe_of(model):
    return probe_model(HostModel(model, 1), signature(model))


def batch_size(b, x):
    return b.Cast(b.Gather(b.Shape(x), np.array(0)), to=onnx.TensorProto.FLOAT)


ROWS_THAT_CANNOT_BE_MERGED = {
    "batch 1 baked into a reshape": lambda b, x: b.Reshape(x, np.array([1, -1])),
    "a reshape that fits one row alone": lambda b, x: b.Reshape(x, np.array([1, 4])),
    "a first axis that is not the batch": lambda b, x: b.Transpose(x),
    "a first axis that is as long as the test's batch": lambda b, x: b.MatMul(b.normal(3, 4), b.Transpose(x)),
    "centred on the batch": lambda b, x: b.Sub(x, b.ReduceMean(x, axes=[0])),
    "scaled by the batch's peak": lambda b, x: b.Div(x, b.ReduceMax(x)),
    "scaled by the batch's size": lambda b, x: b.Mul(x, batch_size(b, x)),
    "softmax across the batch": lambda b, x: b.Softmax(x, axis=0),
    "a running sum": lambda b, x: b.CumSum(x, np.array(0)),
    "reversed": lambda b, x: b.Slice(x, np.array([-1]), np.array([-99]), np.array([0]), np.array([-1])),
    "a slight dependence": lambda b, x: b.Add(x, b.Mul(b.ReduceSum(x), np.array(1e-4))),
    "answers that show nothing": lambda b, x: b.Floor(b.Div(b.ReduceSum(x, np.array([1])), np.array(99.0))),
}


@pytest.mark.parametrize("case", ROWS_THAT_CANNOT_BE_MERGED)
def test_rows_are_merged_only_if_they_are_shown_to_be_independent(case):
    b = Builder()
    assert not probe_of(b.model(ROWS_THAT_CANNOT_BE_MERGED[case](b, b.input("N", 4)))).mergeable


@pytest.mark.parametrize(
    ("drift", "mergeable"),
    [
        (lambda b, x: b.Mul(batch_size(b, x), np.array(1e-3)), True),
        (batch_size, False),
        (lambda b, x: b.Mul(b.ReduceSum(x), np.array(1e-5)), False),
    ],
    ids=["as sums in another order do", "with the batch's size", "with the other rows"],
)
def test_a_quantised_files_rows_may_round_another_way_in_a_batch(drift, mergeable):
    b, scale = Builder(), np.array(1 / 200)
    x = b.input("N", 400)
    rounded = b.DequantizeLinear(b.QuantizeLinear(b.Add(x, drift(b, x)), scale), scale)
    assert probe_of(b.model(rounded)).mergeable == mergeable


def test_rows_may_leave_the_first_axis_on_their_way():
    assert probe_of(recurrent_network()).mergeable


def test_the_probe_takes_the_first_length_that_fits():
    assert probe_of(skip_network()).shapes == ((1, 3, 224, 224),)
    b = Builder()
    assert probe_of(b.model(b.Conv(b.input("N", 1, "samples"), b.normal(2, 1, 600)))).shapes == (
        (1, 1, 16000),
    )


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, 4.0], [3.0, 4.0], math.inf),
        ([np.nan, -np.inf, 2.0], [np.nan, -np.inf, 1.0], 1),
        ([1.0, 1.0], [np.inf, 1.0], math.inf),
        ([1, 2, 3, 5], [1, 2, 3, 4], 0.25),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_distance(actual, expected, error):
    assert distance(np.array(actual), np.array(expected)) == pytest.approx(error)
