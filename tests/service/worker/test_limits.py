"""Small requests that ask for much are refused by a named limit, and large honest ones are served."""

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from PIL import Image
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.onnx_models import residual_network, save
from tests.servers import error_of, infer_body, outputs_of, raw_post, serving, wait_for
from tests.service import costly
from tests.service.conftest import echo
from tests.service.worker.test_grpc import call
from tests.service.worker.test_tritonclient import (
    both_protocols,
    connect,
    tensors_of,
    triton_grpc,
    triton_infer,
)

MODELS = {
    "net": residual_network(),
    "any": echo("float32", "N", 3, "H", "W"),
    "rows": echo("uint8", "N", 1),
    "upscaler": costly.upscaler(),
    "text": costly.text_reader(),
    "filler": costly.filler(),
}
SMALL = {"x": np.ones((1, 3, 2, 2), "float32")}
FOR_7_MIB = {"x": np.ones((1, 3, 200, 200), "float32")}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [save(model, folder / f"{name}.onnx") for name, model in MODELS.items()]


@pytest.fixture(scope="module")
def server(paths):
    """It has the default limits, and one worker."""
    with serving(*paths, "--device", "cpu", "--grpc-port", "0", "--workers", "1") as running:
        yield running
        assert "Traceback" not in running.log
        assert running.metric("worker_restarts_total") == running.metric("engine_restarts_total") == 0


@pytest.fixture(scope="module")
def strict(paths):
    flags = ["--max-output-size", "12MiB", "--image-memory", "64MiB", "--max-request-rows", "100"]
    flags += ["--max-resized-pixels", "1000000", "--max-classes", "5", "--max-image-side", "5000"]
    with serving(*paths, "--device", "cpu", "--grpc-port", "0", "--workers", "1", *flags) as running:
        yield running


def post_image(server, model, data, **query):
    return server.http.post(f"/v2/models/{model}/image", content=data, params=query)


def batches(server, model):
    return server.metric("batch_size_count", model=model)


def length(count):
    return {"x": np.array([count], "float32")}


@pytest.mark.parametrize("shape", [[274877906944, 3, 0, 1], [1000, 3, 0, 1], [1, 3, 2**62, 0]])
def test_an_empty_tensor_with_vast_axes_is_refused_and_never_runs(server, shape):
    x, before = {"name": "x", "shape": shape, "datatype": "FP32"}, batches(server, "any")
    response = server.http.post("/v2/models/any/infer", json={"inputs": [x | {"data": []}]})
    assert "send data" in error_of(response, 400)
    message = service_pb2.ModelInferRequest(model_name="any", inputs=[x], raw_input_contents=[b""])
    with pytest.raises(grpc.RpcError, match="send data"):
        call(server, "ModelInfer", message.SerializeToString())
    assert batches(server, "any") == before


@pytest.mark.parametrize("key", ["inputs", "outputs"])
@pytest.mark.parametrize(
    ("count", "status", "says"), [(350_000, 413, "objects"), (2000, 400, "name: Field required")]
)
def test_a_list_of_empty_objects_is_refused_by_its_length_or_its_first(server, key, count, status, says):
    body = json.dumps(infer_body(SMALL) | {key: [{}] * count}, separators=(",", ":"))
    assert says in error_of(server.http.post("/v2/models/any/infer", content=body), status)


@pytest.mark.parametrize(("tag", "count"), [(b"\x2a", 4_000_000), (b"\x32", 4_000_000), (b"\x2a", 2000)])
def test_a_grpc_message_of_empty_tensors_is_refused(server, tag, count):
    data = service_pb2.ModelInferRequest(model_name="any").SerializeToString() + (tag + b"\0") * count
    with pytest.raises(grpc.RpcError, match=r"over the limit|at most 1024"):
        call(server, "ModelInfer", data)


@both_protocols
def test_millions_of_classes_are_refused_before_the_model_runs(server, protocol):
    x, before = {"x": np.zeros((1, 3, 512, 512), "float32")}, batches(server, "upscaler")
    outputs = [protocol.InferRequestedOutput("y", class_count=10_000_000)]
    with pytest.raises(InferenceServerException, match=r"500,000 \(--max-classes\)"):
        triton_infer(server, "upscaler", x, protocol, outputs=outputs)
    assert batches(server, "upscaler") == before


def test_more_classes_than_a_small_output_has_gives_them_all(server):
    outputs = [{"name": "y", "parameters": {"classification": 10_000_000}}]
    assert outputs_of(server.infer("any", SMALL, outputs=outputs))["y"].shape == (1, 12)


def test_a_gigabyte_of_json_is_refused_before_the_model_runs_and_the_binary_form_is_named(server):
    before = batches(server, "upscaler")
    message = error_of(post_image(server, "upscaler", costly.image_file((1920, 1080), "JPEG")), 413)
    assert all(words in message for words in ("512", "--max-output-size", "binary_data_output"))
    assert batches(server, "upscaler") == before


def test_a_1080p_frame_is_upscaled_four_times_as_binary(server):
    x = np.random.default_rng(0).random((1, 3, 1080, 1920), np.float32)
    y = triton_infer(server, "upscaler", {"x": x}).as_numpy("y")
    assert y.shape == (1, 3, 4320, 7680)
    assert np.array_equal(y[..., 1::4, 2::4], x)


def test_a_48_megapixel_photo_is_classified_like_a_small_one(server):
    large, small = (
        post_image(server, "net", costly.image_file(size, "JPEG")).json()["predictions"]
        for size in ((8000, 6000), (80, 60))
    )
    assert [each["score"] for each in large] == pytest.approx([each["score"] for each in small], abs=1e-4)


def test_an_answer_of_288_mib_that_is_never_read_holds_up_nobody(server):
    x, before = np.ones((1, 3, 1024, 1536), "float32"), batches(server, "upscaler")
    tensor = {"name": "x", "shape": x.shape, "datatype": "FP32", "parameters": {"binary_data_size": x.nbytes}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    with server.connect() as deaf:
        header = f"Inference-Header-Content-Length: {len(head)}"
        deaf.sendall(raw_post("/v2/models/upscaler/infer", head + x.tobytes(), header))
        assert deaf.recv(12) == b"HTTP/1.1 200"
        assert outputs_of(server.infer("any", SMALL))["y"].sum() == 12
        assert triton_infer(server, "any", SMALL, triton_grpc).as_numpy("y").sum() == 12
        # The two do not fit in --max-output-size together, so the client that does not read loses its own.
        assert triton_infer(server, "upscaler", {"x": x}).as_numpy("y").nbytes == 288 << 20
    assert batches(server, "upscaler") == before + 2


@contextmanager
def reading_on_demand(server, name):
    """A gRPC method whose answers stay with the server until the caller takes them."""
    options = {"grpc.enable_http_proxy": 0, "grpc.max_receive_message_length": -1, "grpc.http2.bdp_probe": 0}
    with grpc.insecure_channel(server.grpc_address, list(options.items())) as channel:
        method = channel.stream_stream(f"/inference.GRPCInferenceService/{name}")
        tensor = {"name": "x", "shape": FOR_7_MIB["x"].shape, "datatype": "FP32"}
        request = service_pb2.ModelInferRequest(
            model_name="upscaler", inputs=[tensor], raw_input_contents=[FOR_7_MIB["x"].tobytes()]
        )
        yield lambda count: method(iter([request.SerializeToString()] * count), timeout=60)


def test_unread_grpc_answers_have_a_limit_that_holds_up_only_other_large_ones(paths):
    flags = ["--device", "cpu", "--grpc-port", "0", "--max-output-size", "8MiB", "--client-timeout", "2s"]
    with serving(*paths[1:4], *flags, "--workers", "1") as server:
        with reading_on_demand(server, "ModelInfer") as send:
            unread = [send(1), send(1)]
            wait_for(lambda: server.metric("batch_size_sum", model="upscaler") == 2)
            with pytest.raises(InferenceServerException, match="twice --max-output-size"):
                triton_infer(server, "upscaler", FOR_7_MIB, triton_grpc)
            assert triton_infer(server, "any", SMALL, triton_grpc).as_numpy("y").sum() == 12
            assert triton_infer(server, "upscaler", FOR_7_MIB).as_numpy("y").all()
            assert len(next(unread[0])) > 7 << 20
            assert triton_infer(server, "upscaler", FOR_7_MIB, triton_grpc).as_numpy("y").all()
        # The other one's room is free once its client has gone.
        with reading_on_demand(server, "ModelInfer") as send:
            unread = [send(1), send(1)]
            wait_for(lambda: server.metric("batch_size_sum", model="upscaler") == 6)


def test_a_stream_that_is_not_read_has_few_large_answers_made_for_it(strict):
    before, count = strict.metric("batch_size_sum", model="upscaler"), 30
    with reading_on_demand(strict, "ModelStreamInfer") as send:
        answers = send(count)
        wait_for(lambda: strict.metric("batch_size_sum", model="upscaler") > before)
        time.sleep(1)
        assert strict.metric("batch_size_sum", model="upscaler") <= before + 3
        assert [len(answer) > 7 << 20 for answer in answers] == [True] * count


@pytest.mark.parametrize(
    ("model", "make", "flag"),
    [
        ("net", lambda: costly.black_png(1, 120_000_000), "--max-image-side"),
        ("net", lambda: costly.image_file((12_000, 11_000), mode="1", colour=0), "--max-image-pixels"),
        ("net", costly.vast_gif, "--max-image-pixels"),
        ("text", lambda: costly.image_file((7000, 1)), "--max-image-side"),
        ("any", lambda: costly.image_file((5000, 5000), mode="1", colour=0), "--max-resized-pixels"),
    ],
    ids=["thin", "large", "gif", "thin once resized", "large as an input"],
)
def test_an_image_past_a_limit_is_refused_with_the_flag(server, model, make, flag):
    assert flag in error_of(post_image(server, model, make()), 413)


def test_a_long_line_of_text_is_read(server):
    response = post_image(server, "text", costly.image_file((7000, 32), colour="white"))
    assert [each["score"] for each in response.json()["predictions"]] == pytest.approx([1 / 3] * 3)


def test_images_that_fill_the_decoding_budget_take_turns_and_a_larger_one_is_refused(strict):
    fitting, larger = (costly.image_file((side, side), "JPEG") for side in (3500, 4500))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: post_image(strict, "net", fitting), range(4)))
    assert {(answer.status_code, answer.text) for answer in answers} == {(200, answers[0].text)}
    assert "64 MiB (--image-memory)" in error_of(post_image(strict, "net", larger), 413)


def test_a_tiffs_tiles_count_towards_its_memory(strict):
    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "TIFF", tiffinfo={65000: 16384, 65001: 16384})
    # Pillow writes no tiles, so two private tags become TileWidth and TileLength.
    data = file.getvalue().replace(b"\xe8\xfd", b"\x42\x01").replace(b"\xe9\xfd", b"\x43\x01")
    assert "--image-memory" in error_of(post_image(strict, "net", data), 413)


def test_each_limit_follows_its_flag(strict):
    assert outputs_of(strict.infer("rows", {"x": np.ones((100, 1), "uint8")}))["y"].sum() == 100
    for response, says in [
        (strict.infer("rows", {"x": np.ones((101, 1), "uint8")}), "100 (--max-request-rows)"),
        (post_image(strict, "net", costly.image_file((8, 8)), top=6), "5 (--max-classes)"),
        (post_image(strict, "net", costly.image_file((5001, 1))), "5,000 pixels a side (--max-image-side)"),
        (post_image(strict, "any", costly.image_file((1001, 1000))), "(--max-resized-pixels)"),
        (post_image(strict, "upscaler", costly.image_file((300, 300))), "even as binary"),
    ]:
        assert says in error_of(response, 413)


def test_outputs_whose_size_depends_on_the_data_have_the_same_limit(strict):
    assert triton_infer(strict, "filler", length(3 << 20)).as_numpy("y").sum() == 3 << 20
    assert "as JSON" in error_of(strict.infer("filler", length(3 << 20)), 413)
    with (
        connect(strict, triton_grpc) as client,
        pytest.raises(InferenceServerException, match="even as binary"),
    ):
        client.infer("filler", tensors_of(length(4 << 20), triton_grpc))
