"""Nodes that run on the host, with the rest on the device."""

import numpy as np
import onnx
import pytest
from onnx import helper

from gpu.errors import InputError
from gpu.plan.report import plan_document
from tests.devices import loaded, network_of, run_together, run_with_plan, session_of
from tests.onnx_models import Builder, random_inputs, recurrent_network, reference, relative_error


def hosted(steps):
    return [step.op_type for step in steps if step.choice.algorithm == "onnxruntime"]


def assert_same(device, model, inputs):
    """Returns the operators that ran on the host."""
    actual, steps = run_with_plan(device, model, inputs)
    for name, expected in reference(model, inputs).items():
        assert (actual[name].shape, actual[name].dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], expected, 1e-4, 1e-5)
        else:
            np.testing.assert_array_equal(actual[name], expected)
    return hosted(steps)


def test_an_lstm_runs_between_two_convolutions_and_the_plan_says_why(device):
    model = recurrent_network()
    with session_of(device, network_of(model, [4], [((1, 4, 7),)]), "fp16") as session:
        callers = [{"x": np.random.default_rng(n).standard_normal((n, 4, 7), "float32")} for n in (1, 2)]
        outputs = [{"y": None}, {"y": None}]
        run_together(session, callers, outputs)
        [program] = plan_document(session.plan("model"))["programs"]
    for sent, received in zip(callers, outputs, strict=True):
        assert relative_error(received["y"], reference(model, sent)["y"]) < 1e-2
    steps = {step["name"]: step for step in program["steps"]}
    assert (steps["lstm"]["provider"], steps["lstm"]["reason"]) == ("host", "the operator has no GPU kernel")
    assert "host" not in (steps["before"]["provider"], steps["y"]["provider"])


def detector():
    b = Builder()
    x = b.input(1, 3, 4, 4)
    corners = b.Transpose(b.Reshape(b.Sigmoid(b.conv(x, 3, 4)), np.array([1, 4, 16])), perm=[0, 2, 1])
    scores = b.Reshape(b.Conv(x, np.ones((1, 3, 1, 1))), np.array([1, 1, 16]))
    kept = b.NonMaxSuppression(corners, scores, np.array([9]), np.array([0.2]), np.array([0.5]))
    boxes = b.Relu(b.Gather(corners, b.Gather(kept, np.array(2), axis=1), axis=1))
    return b.model(kept, boxes, scores, dtype=["int64", "float32", "float32"])


@pytest.mark.parametrize("shift", [0, -9], ids=["some boxes", "none"])
def test_what_follows_non_max_suppression_has_a_shape_that_depends_on_the_data(device, shift):
    inputs = {"x": random_inputs(detector())["x"] + np.float32(shift)}
    assert assert_same(device, detector(), inputs) == ["Gather", "Gather", "Relu"]


def branching(condition):
    b = Builder()
    x = b.conv(b.input(1, 3, 4, 4), 3, 8)
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(op_type, [x], [side])],
            side,
            [],
            [helper.make_tensor_value_info(side, onnx.TensorProto.FLOAT, None)],
        )
        for side, op_type in (("then", "Relu"), ("else", "Neg"))
    }
    return b.model(b.conv(b.If(condition(b, x), **branches), 8, 2))


@pytest.mark.parametrize("sign", [1, -1])
def test_an_if_on_the_data_runs_on_the_host_and_what_follows_on_the_device(device, sign):
    model = branching(lambda b, x: b.Greater(b.ReduceSum(x, keepdims=0), np.array(0.0)))
    assert assert_same(device, model, {"x": sign * random_inputs(model)["x"]}) == ["If"]


def test_an_if_on_a_shape_is_decided_when_it_is_planned(device):
    model = branching(lambda b, x: b.Equal(b.Gather(b.Shape(x), np.array(2)), np.array(4)))
    assert assert_same(device, model, random_inputs(model)) == []


def test_strings_sequences_constants_and_empty_inputs_pass_through(device):
    b = Builder()
    y = b.conv(b.input(1, 3, 4, 4), 3, 8)
    third = b.SequenceAt(b.SplitToSequence(y, axis=1), np.array(2))
    tag, none = b.Identity(b.input(2, name="tag", dtype="object")), b.Relu(b.input("L", name="none"))
    model = b.model(third, tag, b.Shape(y), none, dtype=["float32", "object", "int64", "float32"])
    inputs = {
        "x": np.ones((1, 3, 4, 4), "float32"),
        "tag": np.array(["a", "ü"], object),
        "none": np.ones(0, "float32"),
    }
    assert assert_same(device, model, inputs) == ["Relu"]


def lookup():
    b = Builder()
    return b.model(b.Relu(b.Gather(b.normal(5, 3), b.input("N", 4, dtype="int64"), name="lookup"), name="y"))


def test_a_bad_index_is_refused_but_never_one_that_was_left_in_a_spare_row(device):
    with loaded(device, lookup(), [4]) as (model, _):
        with pytest.raises(InputError, match="'lookup'"):
            model.program_for(4).infer({"x": np.full((4, 4), 99)})
        inputs = {"x": np.array([[0, 4, 1, -1]])}
        np.testing.assert_array_equal(
            model.program_for(4).infer(inputs, 1)["y"], reference(lookup(), inputs)["y"]
        )


def test_a_program_with_host_steps_can_be_tuned(device):
    b = Builder()
    model = b.model(b.Relu(b.Atan(b.Abs(b.input("N", 4)))))
    with loaded(device, model, [1], planner="tuned", replays=3) as (_, plan):
        [program] = plan.programs
    assert (plan.planner, hosted(program.steps)) == ("tuned", ["Atan"])
    assert (program.host_trips, program.host_trip_bytes) == (1, 32)
    assert [step.op_type for step in program.steps[1:4]] == ["MemcpyToHost", "Atan", "MemcpyFromHost"]


def head(select):
    """A detector's second stage: RoiAlign and a convolution on the boxes that `select` gives."""
    b = Builder()
    x = b.input(1, 3, 4, 4)
    features = b.conv(x, 3, 8)
    corners = b.Mul(b.Sigmoid(b.Transpose(b.Reshape(b.conv(x, 3, 4), np.array([4, 16])))), np.array(4.0))
    kept = select(b, corners, b.Reshape(b.Conv(x, np.ones((1, 3, 1, 1))), np.array([16])))
    regions = b.RoiAlign(
        features,
        b.Gather(corners, kept),
        b.Mul(kept, np.array(0)),
        output_height=3,
        output_width=3,
        sampling_ratio=2,
    )
    return b.model(b.Relu(b.conv(regions, 8, 8, name="head")))


def by_threshold(b, corners, scores):
    return b.Squeeze(b.NonZero(b.Greater(scores, np.array(0.5))), np.array([0]))


def by_suppression(b, corners, scores):
    boxes, scores = b.Unsqueeze(corners, np.array([0])), b.Unsqueeze(scores, np.array([0, 1]))
    return b.Gather(
        b.NonMaxSuppression(boxes, scores, np.array([9]), np.array([0.2]), np.array([0.5])),
        np.array(2),
        axis=1,
    )


@pytest.mark.parametrize("select", [by_threshold, by_suppression])
def test_a_head_after_a_selection_runs_on_the_device_for_any_count(device, select):
    model, counts = head(select), set()
    with loaded(device, model, [1]) as (instance, plan):
        for shift in (0, 0.5, -9, 9, 0):
            inputs = {"x": random_inputs(model)["x"] + np.float32(shift)}
            [actual], [expected] = (
                instance.program_for(1).infer(inputs).values(),
                reference(model, inputs).values(),
            )
            assert actual.shape == expected.shape
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)
            counts.add(len(actual))
    assert 0 in counts
    assert len(counts) > 2
    assert set(hosted(plan.programs[0].steps)) <= {"NonZero", "Squeeze", "Gather", "Mul"}


def test_a_loop_over_the_batch_is_unrolled(device):
    b, body = Builder(), Builder()
    x = b.input("N", 3, 4, 4)
    image = body.Gather(x, body.input(name="i", dtype="int64"))
    scaled = body.Div(image, body.ReduceMax(body.Abs(image), name="peak"), name="scaled")
    goes_on = body.Identity(body.input(name="condition", dtype="bool"), name="goes_on")
    loop = body.model(goes_on, scaled, dtype=["bool", "float32"]).graph
    images = b.Loop(b.Gather(b.Shape(x), np.array(0), name="count"), np.array(True), body=loop)
    model = b.model(b.Relu(b.conv(images, 3, 8)))
    assert assert_same(device, model, random_inputs(model, 3)) == []
