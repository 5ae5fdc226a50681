"""Our own parsers read mutated inputs. Each is read or refused in words, within a cap on memory and time.

The inputs are seeded. FUZZ_SCALE=100 tries a hundred times as many.
"""

import base64
import io
import json
import math
import os
import random
import signal
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from PIL import Image
from tritonclient.grpc import service_pb2

from gpu.errors import InputError, UserError
from gpu.graph.onnx_file import DYNAMIC, Signature, TensorSpec
from service.config.image import ImageSettings
from service.config.units import parse_duration, parse_shapes, parse_size
from service.models.triton_config import read_triton_config
from service.protocol import encoded_images, grpc_codec, grpc_limits, http_codec, large_json
from service.protocol.errors import RequestError
from service.protocol.interface import ModelInterface
from service.tasks import jpeg
from tests.service.models.test_repository import CONFIG
from tests.service.tasks.test_jpeg import SMALL, TARGET, encoded, turned

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
# For one input. The time is of the processor, and only a parser that hangs comes near it.
MAX_BYTES, MAX_SECONDS = 32 << 20, 10
REFUSALS = (InputError, RequestError)
NUMBERS = [b"0", b"-1", b"1.5", b"1e999", b"4294967296", b"9223372036854775807", b"9" * 40]
JSON_WORDS = [*NUMBERS, b"[", b"]", b"[]", b"],[", b"{}", b",", b" ", b'"', b"\\", b"null", b'"data":[7],']
SPECS = (TensorSpec("x", "float32", None), TensorSpec("w", "object", (DYNAMIC,)))
INTERFACE = ModelInterface.of(Signature(SPECS, SPECS))


def mutated(rng, data, words):
    """Has up to three pieces overwritten, inserted, dropped or repeated."""
    data = bytearray(data)
    for _ in range(rng.randrange(4)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 0, 1, 1, 2, 8])
        piece = data[start:end]
        data[start:end] = rng.choice(
            [rng.choice(words)] * 3 + [rng.randbytes(len(piece)), b"", piece * 2, piece * 999]
        )
    return bytes(data)


def fuzz(check, seeds, words, count):
    """Calls `check` on mutations of the seeds. It returns whether the input was read, as some must be."""

    def give_up(*_):
        pytest.fail(f"over {MAX_SECONDS} s")

    rng, outcomes, handler = random.Random(0), set(), signal.signal(signal.SIGPROF, give_up)
    check(seeds[0])  # for its imports
    tracemalloc.start()
    try:
        for _ in range(count * SCALE):
            data = mutated(rng, rng.choice(seeds), words)
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
            outcomes.add(bool(check(data)))
            assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    except BaseException as error:
        error.add_note(f"The input was {data!r:.3000}")
        raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        tracemalloc.stop()
    assert outcomes == {True, False}


def http_inputs(body, header_length=None):
    with suppress(*REFUSALS):
        inputs = http_codec.parse_request(memoryview(body), header_length, INTERFACE, None).inputs
        return {name: (x.shape, x.tolist() if name == "w" else x.tobytes()) for name, x in inputs.items()}


def request_json(x, w):
    inputs = [{"name": "x", "datatype": "FP32", **x}, {"name": "w", "datatype": "BYTES", "shape": [2], **w}]
    return json.dumps({"inputs": inputs}, separators=(",", ":")).encode()


def test_json_in_chunks_reads_as_it_does_whole(monkeypatch):
    def check(body):
        monkeypatch.setattr(http_codec, "LARGE_JSON_BYTES", math.inf)
        whole = http_inputs(body)
        monkeypatch.setattr(http_codec, "LARGE_JSON_BYTES", 0)
        in_chunks = http_inputs(body)
        # Numbers that are no tensor's data are skipped, so a fault among them goes unseen.
        assert in_chunks == whole or (whole is None and body.count(b'"data"') > 2)
        return whole

    monkeypatch.setattr(large_json, "_CHUNK_BYTES", 64)
    arrays = [
        np.arange(math.prod(s)).reshape(s) / 4 for s in [(60,), (2, 3, 5), (1, 7, 1, 2), (3, 0), (1,), ()]
    ]
    seeds = [
        request_json({"shape": x.shape, "data": data.tolist()}, {"data": ['"data":[1]', "\\"]})
        for x in arrays
        for data in (x, x.ravel())
    ]
    fuzz(check, seeds, JSON_WORDS, 3000)


def test_binary_tensors_are_the_bytes_that_were_sent():
    def check(data):
        head, _, binary = data.partition(b"|")
        inputs = http_inputs(head + binary, str(len(head)))
        assert not inputs or inputs["x"][1] in binary
        return inputs

    sizes = ({"parameters": {"binary_data_size": nbytes}} for nbytes in (24, 11))
    head = request_json({"shape": [2, 3], **next(sizes)}, next(sizes))
    fuzz(
        check, [head + b"|" + bytes(range(24)) + b"\1\0\0\0a\2\0\0\0bc"], [*NUMBERS, b"\xff" * 4, b",0"], 2000
    )


def test_a_grpc_message_that_passes_its_check_is_read_or_refused(monkeypatch):
    def check(data):
        with suppress(DecodeError, *REFUSALS):
            grpc_limits.check_size(data, is_inference=True)
            message = service_pb2.ModelInferRequest.FromString(data)
            inputs = grpc_codec.parse_request(message, INTERFACE, None).inputs
            assert {x.name: tuple(x.shape) for x in message.inputs} == {n: x.shape for n, x in inputs.items()}
            return True

    monkeypatch.setattr(grpc_limits, "MAX_DOCUMENT_BYTES", 80)
    x, w = (
        {"name": "x", "datatype": "FP32", "shape": [4, 5]},
        {"name": "w", "datatype": "BYTES", "shape": [1]},
    )
    typed = [x | {"contents": {"fp32_contents": range(20)}}, w | {"contents": {"bytes_contents": [b"a"]}}]
    messages = [{"inputs": typed}, {"inputs": [x, w], "raw_input_contents": [bytes(80), b"\1\0\0\0a"]}]
    seeds = [service_pb2.ModelInferRequest(**fields).SerializeToString() for fields in messages]
    fuzz(check, seeds, [b"\x2a\0", b"\x3a\0", b"\xff" * 9 + b"\1", b"\x80", b"\x0b"], 2000)


def test_images_in_json_are_their_base64_or_are_refused():
    def check(body):
        with suppress(*REFUSALS):
            files = encoded_images.from_document(memoryview(body), 8)
            texts = (text.rpartition(",")[2] + "==" for text in json.loads(body)["images"])
            assert files == [base64.urlsafe_b64decode("".join(text.split())) for text in texts]
            return True

    seeds = [json.dumps({"images": ["AAEC/w==", "data:image/png;base64,YW Jj\n_-8"]}).encode()]
    fuzz(check, seeds, [*JSON_WORDS, b"=", b"A", b"data:", b"\\ud800", b"\\u00e9"], 2000)


def test_a_jpeg_that_is_passed_to_the_gpu_is_one_that_pillow_decodes():
    def check(data):
        with suppress(RequestError):
            if found := jpeg.for_gpu(memoryview(data), TARGET, ImageSettings()):
                (image := Image.open(io.BytesIO(data))).load()
                assert image.size == found[0].crop[:2]
            return found

    seeds = [
        encoded(SMALL, "JPEG"),
        encoded(SMALL.convert("L"), "JPEG", restart_marker_blocks=2),
        turned(SMALL, 6),
    ]
    markers = [bytes([0xFF, marker]) for marker in (0, 0xC0, 0xC2, 0xC4, 0xD0, 0xD9, 0xDA, 0xDB, 0xE1, 0xFF)]
    fuzz(check, seeds, [*markers, b"\0\0", b"\xff\xfe\0\2"], 2000)


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence:DeprecationWarning")
def test_a_config_pbtxt_is_refused_or_gives_shapes_that_convert(tmp_path):
    def check(data):
        (folder / "config.pbtxt").write_bytes(data)
        with suppress(UserError):
            interface = ModelInterface.of(signature, True, read_triton_config(folder).interface)
            for reshape in (*interface.input_reshapes.values(), *interface.output_reshapes.values()):
                shape = tuple(3 if size == DYNAMIC else size for size in reshape.client)
                assert math.prod(reshape.to_file(shape)) == math.prod(shape)
                assert reshape.to_client(reshape.to_file(shape)) == shape
            return True

    (folder := tmp_path / "net").mkdir()
    signature = Signature((TensorSpec("x", "float32", (DYNAMIC, 4)),), (TensorSpec("y", "float32", None),))
    reshaped = """input { name: "x" format: 2 dims: [2, 2] reshape { shape: [4] } optional: true }
        output { name: "y" dims: [-1, 1] reshape { shape: [-1] } }
        version_policy { latest { num_versions: 2 } }
        parameters { key: "k" value { string_value: "\\303\\251" } }"""
    words = [*NUMBERS, *rb'{ } [ , - " \ \377 \0 # reshape{}'.split(), b"\n"]
    fuzz(check, [CONFIG.encode(), reshaped.encode()], words, 1000)


@pytest.mark.parametrize(
    ("parse", "seeds"),
    [
        (parse_size, [b"64MiB", b" 1.5 gb", b"0"]),
        (parse_duration, [b"2ms", "500 µs".encode(), b"1.5min"]),
        (lambda text: sum(sum(map(sum, shape)) for shape in parse_shapes(text)), [b"3x48x320, 4; 1 x 2"]),
    ],
    ids=["sizes", "durations", "shapes"],
)
def test_a_setting_is_a_finite_number_or_is_refused_with_an_example(parse, seeds):
    def check(data):
        try:
            value = parse(data.decode(errors="replace"))
        except ValueError as error:
            refusal = str(error)
        else:
            assert 0 <= value < math.inf
            return True
        assert "such as" in refusal
        return False

    fuzz(check, seeds, [*NUMBERS, b" ", b".", b"x", b"nan", "²".encode(), "٣".encode()], 1000)
