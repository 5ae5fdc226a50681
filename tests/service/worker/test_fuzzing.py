"""Generated requests: whatever comes is answered, or refused in words."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.errors import InputError
from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec
from service.protocol.http_codec import parse_request
from service.protocol.interface import ModelInterface
from service.protocol.tensors import DATATYPES, to_bytes
from tests.onnx_models import residual_network, save
from tests.servers import serving

REGIONS = {"r": np.zeros(64, np.uint8)}
JUNK = st.sampled_from([None, True, -1, 0, 1, 3, 1.5, 2**63, "", "r", "x", [], [0], [2**39, 0], [[1]], {}])
PARAMETERS = ["binary_data_size", *(f"shared_memory_{part}" for part in ("region", "offset", "byte_size"))]


@st.composite
def requests(draw):
    """A signature, arrays for it, and a valid request's JSON and binary parts."""
    arrays = {}
    for name in "xw"[: draw(st.integers(1, 2))]:
        dtype, shape = draw(st.sampled_from(list(DATATYPES))), draw(st.lists(st.integers(0, 3), max_size=3))
        values = np.arange(np.prod(shape, dtype=int))
        arrays[name] = (values.astype(str) if dtype == "object" else values).astype(dtype).reshape(shape)
    specs = tuple(TensorSpec(name, x.dtype.name, (DYNAMIC,) * x.ndim) for name, x in arrays.items())
    inputs = [
        {"name": name, "datatype": DATATYPES[x.dtype.name], "shape": x.shape}
        | {"parameters": {"binary_data_size": len(to_bytes(x))}}
        for name, x in arrays.items()
    ]
    return (
        ModelInterface.of(Signature(specs, specs)),
        arrays,
        {"inputs": inputs},
        b"".join(map(to_bytes, arrays.values())),
    )


@given(requests())
@settings(max_examples=200)
def test_binary_tensors_of_every_type_and_shape_are_read_as_they_were_sent(request):
    signature, arrays, document, binary = request
    head = json.dumps(document).encode()
    inputs = parse_request(memoryview(head + binary), str(len(head)), signature, None).inputs
    for name, x in arrays.items():
        np.testing.assert_array_equal(inputs[name], x, strict=True)


@given(requests(), st.data())
@settings(max_examples=1500)
def test_a_damaged_binary_request_is_refused_or_still_fits_the_model(request, data):
    signature, _, document, binary = request
    tensor = data.draw(st.sampled_from(document["inputs"]))
    tensor["parameters"] |= data.draw(st.dictionaries(st.sampled_from(PARAMETERS), JUNK, max_size=3))
    tensor |= data.draw(st.dictionaries(st.sampled_from([*tensor, "data"]), JUNK, max_size=1))
    head = json.dumps(document).encode()
    body = bytearray(head + binary)
    for at, patch in data.draw(
        st.lists(st.tuples(st.integers(0, len(body)), st.binary(max_size=5)), max_size=1)
    ):
        body[len(body) - at : len(body) - at + 2] = patch
    length = data.draw(st.sampled_from([str(len(head))] * 6 + ["0", "1", "", "²", str(len(body)), None]))
    try:
        inputs = parse_request(memoryview(body), length, signature, REGIONS).inputs
    except InputError:
        return
    assert {name: (x.dtype.name, x.ndim) for name, x in inputs.items()} == {
        spec.name: (spec.dtype, len(spec.dims)) for spec in signature.signature.inputs
    }


def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_openapi_document(tmp_path):
    save(residual_network(), tmp_path / "models" / "net" / "1" / "model.onnx")
    # Unloading the one model would turn most other requests into the same 404.
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\nmodel = "net"\nversion = "1"\n'
        '[[operations]]\ninclude-path = "/v2/repository/models/{model}/unload"\n'
        'parameters = { model = "absent" }\n'
    )
    with serving(
        tmp_path / "models", "--device", "cpu", "--model-control", "--client-shared-memory"
    ) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"]
        command += ["--phases", "coverage,fuzzing", "--max-examples", "25", "--seed", "0"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stdout
        assert server.metric("requests_total", model="net", outcome="invalid") > 50
        assert "Traceback" not in server.log
