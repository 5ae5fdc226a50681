"""JSON that is too large to be made into objects all at once, in both directions."""

import json
import tracemalloc

import numpy as np
import pytest

from gpu.errors import InputError
from gpu.graph.onnx_file import Signature, TensorSpec
from service.protocol.errors import RequestError
from service.protocol.http_codec import parse_request, write_response
from service.protocol.interface import ModelInterface
from service.protocol.requests import OutputOptions, ParsedRequest

SPECS = (TensorSpec("x", "float32", None),)
X = np.random.default_rng(0).standard_normal((2, 3, 100, 101), np.float32)


def parse(body):
    return parse_request(memoryview(body), None, ModelInterface.of(Signature(SPECS, SPECS)), None).inputs["x"]


def body_of(data, shape):
    return b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": %a, "data": %b}]}' % (list(shape), data)


@pytest.mark.parametrize("nesting", [X.shape, (2, -1), (-1,)])
@pytest.mark.parametrize("indent", [None, 1])
def test_a_large_tensor_is_read_exactly_however_it_is_nested(nesting, indent):
    data = json.dumps(X.reshape(nesting).tolist(), indent=indent).encode()
    np.testing.assert_array_equal(parse(body_of(data, X.shape)), X, strict=True)


def test_many_empty_rows_are_an_empty_tensor():
    assert parse(body_of(json.dumps([[]] * 50_000).encode(), [50_000, 0])).shape == (50_000, 0)


@pytest.mark.parametrize("element", [b"[]", b"[[]]", b"{}", b'""', b"0", b"null"])
def test_a_million_values_that_do_not_fit_are_refused_with_no_object_for_each(element):
    body = body_of(b"[%b]" % b",".join([element] * 1_000_000), [2])
    tracemalloc.start()
    try:
        with pytest.raises((InputError, RequestError)):
            parse(body)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(body)
    finally:
        tracemalloc.stop()


def test_large_outputs_are_written_as_valid_json_beside_small_ones():
    results = {"large": X, "small": X[0, 0, 0], "last": X[1]}
    parsed = ParsedRequest({}, dict.fromkeys(results, OutputOptions()), id="a")
    document = json.loads(b"".join(write_response("m", "1", parsed, results).parts))
    assert (document["id"], [y["name"] for y in document["outputs"]]) == ("a", list(results))
    for y in document["outputs"]:
        np.testing.assert_array_equal(np.float32(y["data"]).reshape(y["shape"]), results[y["name"]])
