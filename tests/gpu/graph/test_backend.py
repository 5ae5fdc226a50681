"""ONNX's own node tests, for every operator in the table.

They give weights, shapes and axes as inputs, where a model has constants. So each runs with its inputs as
they are, and if that needs the host, again with more and more of them as constants.
"""

import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node

from gpu.errors import ModelError
from gpu.graph.constants import fold_constants
from gpu.graph.ir import Host
from gpu.graph.network import Network
from gpu.graph.onnx_file import signature
from gpu.graph.operators import EXPANDED, OPERATORS
from gpu.graph.probe import Probe
from tests.devices import compile_ahead, session_of

# What the manual's table leaves to the host, by the words that ONNX has in those tests' names.
ON_THE_HOST = {
    "triu_zero", "tril_zero", "with_argmax", "select_last_index", "training", "tf_crop_and_resize", "empty",
    "zero_size", "allowzero", "int8", "int16", "int32", "int64", "float64", "to_double", "bool_inputs",
    "string", "test_scan_sum", "local_window_gqa_rank4_mask", "blocked",
    "e4m3", "e5m2", "float4", "int4", "int2",
}  # fmt: skip
# Where scale × length is not whole, ONNX's reference aligns the last corner with a pixel that does not exist.
# ONNX Runtime and PyTorch use the output's own last pixel, and `test_operators` holds convserve to that.
AGAINST_ONNX_RUNTIME = {f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")}
TESTED = sorted([*OPERATORS, *EXPANDED, "Loop", "Scan"])


@cache
def cases_by_operator():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        every = node.collect_testcases(None)
    found = defaultdict(list)
    for case in every:
        if len(case.model.graph.node) == 1 and "expanded" not in case.name and has_servable_ports(case.model):
            operator = case.model.graph.node[0].op_type
            found[operator].append(in_float32(case) if operator in ("CumSum", "Einsum") else case)
    return found


def has_servable_ports(model):
    try:
        signature(model)
    except ModelError:
        return False
    return True


def in_float32(case):
    """The case with float32 for float64, which is the only type of some operators' tests."""
    for port in (*case.model.graph.input, *case.model.graph.output):
        if port.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    case.data_sets = [
        [[x.astype(np.float32) if x.dtype == np.float64 else x for x in map(as_array, side)] for side in data]
        for data in case.data_sets
    ]
    return case


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def network_on_device(case):
    """None if the node needs the host either way."""
    values = dict(
        zip((x.name for x in case.model.graph.input), map(as_array, case.data_sets[0][0]), strict=True)
    )
    for variables in (slice(None), slice(3), slice(1), slice(-1, None)):
        model, inputs = onnx.ModelProto(), dict(list(values.items())[variables])
        model.CopyFrom(case.model)
        model.graph.initializer.extend(
            numpy_helper.from_array(values[n], n) for n in values if n not in inputs
        )
        probe = Probe(inputs, {}, True, False)
        network = Network(fold_constants(model), signature(model), probe, (), {})
        graph = network.graph(probe.shapes)
        if not any(isinstance(step.op, Host) for step in graph.nodes):
            return Network(network.folded, network.signature, probe, (), {probe.shapes: graph})
    return None


@cache
def networks_of(operator):
    cases = (case for case in cases_by_operator()[operator] if case.name not in AGAINST_ONNX_RUNTIME)
    return {case.name: (case, network_on_device(case)) for case in cases}


@pytest.fixture(scope="module")
def prepared(device):
    """All the kernels are compiled in one go, since each start of the compiler takes seconds."""
    networks = (network for operator in TESTED for _, network in networks_of(operator).values() if network)
    return compile_ahead(device, networks)


@pytest.mark.parametrize("operator", TESTED)
def test_an_operator_passes_onnxs_node_tests(prepared, operator):
    networks = networks_of(operator)
    hosted = [name for name, (_, network) in networks.items() if network is None]
    assert [name for name in hosted if not any(word in name.lower() for word in ON_THE_HOST)] == []
    assert len(hosted) < len(networks)
    for name, (case, network) in networks.items():
        if network:
            with session_of(prepared, network) as session:
                outputs = session.instances["model"].program_for(0).infer(network.probe.inputs)
            for actual, expected in zip(outputs.values(), map(as_array, case.data_sets[0][1]), strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
                np.testing.assert_allclose(actual, expected, case.rtol, max(case.atol, 1e-6), err_msg=name)
