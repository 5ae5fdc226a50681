"""Exported models, whole, against ONNX Runtime. With -s, each prints its errors."""

import numpy as np
import pytest

from gpu.graph.ir import Conv, Host
from gpu.graph.onnx_file import read_model
from gpu.graph.probe import distance
from tests import ocr
from tests.devices import TOLERANCE, network_of, run, session_of
from tests.onnx_models import reference

PRECISIONS = ["fp32", "tf32", "fp16"]
# The first is the sample for the check at load and is planned then, and the others as they come.
OCR_SIZES = {
    "detector": [(480, 640), (96, 160), (224, 320)],
    "classifier": [(48, 192), (48, 100), (64, 321)],
    "recogniser": [(48, 320), (48, 97), (48, 640)],
}
ARCHITECTURES = {
    "efficientnet_b0": [(3, 224, 224)],
    "mobilenet_v3_large": [(3, 224, 224)],
    "mobilenet_v3_small": [(3, 224, 224)],
    "resnext50": [(3, 224, 224)],
    "deeplabv3": [(3, 256, 256), (3, 130, 171)],
    "detector": [(3, 640, 640)],
    "unet": [(3, 128, 128), (3, 48, 208)],
    "keypoints": [(1, 480, 640)],
    "speaker": [(200, 80), (57, 80)],
}


def assert_serves(device, name, model, requests):
    """Two rows each. A precision that fails its check at load must have given way, and said so."""
    network, expected = network_of(model, [2], sample=requests[0]), [reference(model, x) for x in requests]
    assert network.buckets
    for precision in PRECISIONS:
        with session_of(device, network, precision, check=True) as session:
            plan, instance, errors = session.plan("model"), session.instances["model"], []
            for inputs, wanted in zip(requests, expected, strict=True):
                shapes = tuple(x.shape for x in inputs.values())
                if not instance.find(shapes):
                    instance.keep(instance.plan_shape(shapes))
                assert not any(step.choice.provider == "host" for step in instance.find(shapes).program.steps)
                actual = instance.find(shapes).infer(inputs)
                errors.append(max(distance(actual[output], wanted[output]) for output in wanted))
        print(f"\n{name} {precision} as {plan.precision}:", *(f"{error:.1e}" for error in errors), end="")
        assert plan.precision == precision or (precision == "fp16" and not plan.checks[0].passed)
        assert max(errors) < TOLERANCE[plan.precision]


@pytest.mark.gpu
@pytest.mark.parametrize("name", OCR_SIZES)
def test_an_ocr_model_matches_onnx_runtime_on_text_of_several_sizes(cuda, name):
    assert_serves(
        cuda, name, read_model(ocr.fetch(name)), [ocr.rendered(*size, 2) for size in OCR_SIZES[name]]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_exported_architecture_matches_onnx_runtime(cuda, name, exporter, tmp_path):
    from tests.torch_models import export

    random = np.random.default_rng(0)
    requests = [{"x": random.standard_normal((2, *row), np.float32)} for row in ARCHITECTURES[name]]
    assert_serves(
        cuda, f"{name} {exporter}", read_model(export(name, tmp_path, exporter == "dynamo")), requests
    )


@pytest.mark.hub
@pytest.mark.parametrize("name", OCR_SIZES)
def test_an_ocr_model_needs_no_host_node_and_few_steps_beside_its_convolutions(name):
    network = network_of(read_model(ocr.fetch(name)), [2])
    nodes = network.graph(((2, 3, *OCR_SIZES[name][0]),)).nodes
    assert network.buckets
    assert not any(isinstance(node.op, Host) for node in nodes)
    assert len(nodes) < 2 * sum(isinstance(node.op, Conv) for node in nodes)


@pytest.mark.gpu
def test_the_recogniser_reads_its_text_in_fp16(cuda):
    model = read_model(ocr.fetch("recogniser"))
    [actual] = run(cuda, model, ocr.rendered(48, 88), "fp16").values()
    assert ocr.decode(model, actual[0]).strip() == "Quick"
