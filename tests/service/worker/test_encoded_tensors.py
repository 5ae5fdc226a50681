"""Image files as a BYTES tensor on infer, and binary tensors from the image route."""

import base64

import numpy as np
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.http import InferenceServerClient

from tests.servers import error_of, outputs_of
from tests.service.tasks.test_images import encoded
from tests.service.worker.test_tritonclient import both_protocols, connect, triton_grpc
from tests.task_models import scene

FILES = [encoded(scene(box=(20 * i, 40, 200, 120)), "JPEG", quality=95, subsampling=0) for i in range(5)]


def one_by_one(server, model, name, count):
    answers = (server.http.post(f"/v2/models/{model}/image", content=file) for file in FILES[:count])
    return np.concatenate([outputs_of(answer)[name] for answer in answers])


def as_json(files, shape=None):
    data = [base64.b64encode(file).decode() for file in files]
    return {"inputs": [{"name": "images", "datatype": "BYTES", "shape": shape or [len(files)], "data": data}]}


@both_protocols
@pytest.mark.parametrize(
    ("model", "output", "shape"), [("v8", "output0", [1]), ("detr", "pred_boxes", [5, 1])]
)
def test_tritons_clients_send_files_in_place_of_the_image_input(task_server, protocol, model, output, shape):
    files = np.array(FILES[: shape[0]], object).reshape(shape)
    tensor = protocol.InferInput("images", shape, "BYTES").set_data_from_numpy(files)
    with connect(task_server, protocol) as client:
        found = client.infer(model, [tensor]).as_numpy(output)
    np.testing.assert_allclose(found, one_by_one(task_server, model, output, shape[0]), atol=1e-4)


def test_files_may_be_base64_in_json_or_grpcs_typed_contents(task_server):
    expected = one_by_one(task_server, "v8", "output0", 2)
    found = outputs_of(task_server.http.post("/v2/models/v8/infer", json=as_json(FILES[:2])))["output0"]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    message = service_pb2.ModelInferRequest(model_name="v8")
    message.inputs.add(name="images", datatype="BYTES", shape=[2]).contents.bytes_contents.extend(FILES[:2])
    with connect(task_server, triton_grpc) as client:
        [raw] = client._client_stub.ModelInfer(message).raw_output_contents
    np.testing.assert_allclose(np.frombuffer(raw, np.float32), expected.ravel(), atol=1e-4)


@pytest.mark.parametrize(
    ("files", "shape", "status", "says"),
    [
        ([b"text"], None, 400, "not an image"),
        ([FILES[0], b"text"], None, 400, "image 1: "),
        (FILES[:1], [1, 3, 64, 64], 400, "as [N] or [N, 1]"),
        (FILES[:1], [2], 400, "a list of 2 image files"),
        ([], [0], 400, "at least one"),
        (FILES * 5, None, 413, "--max-request-images"),
    ],
)
def test_a_bad_tensor_of_files_is_refused(task_server, files, shape, status, says):
    assert says in error_of(task_server.http.post("/v2/models/v8/infer", json=as_json(files, shape)), status)


def test_images_that_become_tensors_of_two_sizes_are_pointed_to_predict(task_server):
    request = as_json([FILES[0], encoded(scene(30, 30))])
    request["inputs"][0]["name"] = "x"
    assert "/predict" in error_of(task_server.http.post("/v2/models/upscaler/infer", json=request), 400)


@pytest.mark.parametrize(
    "asking",
    [{"params": {"binary_data_output": "true"}}, {"headers": {"Accept": "application/octet-stream"}}],
)
def test_the_image_route_gives_binary_tensors_when_asked(task_server, asking):
    answer = task_server.http.post("/v2/models/v8/image", content=FILES[0], **asking)
    length = int(answer.headers["Inference-Header-Content-Length"])
    found = InferenceServerClient.parse_response_body(answer.content, header_length=length).as_numpy(
        "output0"
    )
    np.testing.assert_allclose(found, one_by_one(task_server, "v8", "output0", 1), rtol=1e-6)
