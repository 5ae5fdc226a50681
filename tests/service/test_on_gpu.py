"""Real ResNet-18 weights, real photos and a real server, on a GPU."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from service.config.settings import Settings
from service.models.source import resolve_models
from service.tasks import images, preprocess
from tests import photos
from tests.devices import TOLERANCE, loaded
from tests.onnx_models import (
    Builder,
    bottlenecks,
    perceptron,
    random_inputs,
    reference,
    relative_error,
    residual_network,
    save,
)
from tests.servers import convserve, outputs_of, serving, traffic
from tests.service.worker.test_tritonclient import call_concurrently, triton_infer

pytestmark = [pytest.mark.gpu, pytest.mark.hub]

RESNET = "hf:timm/resnet18.a1_in1k"
FLAGS = (f"r18={RESNET}", "--device", "cuda", "--precision", "fp16", "--max-batch-size", "8")


@pytest.fixture(scope="module")
def resnet():
    """The model, the photos as its input, and ONNX Runtime's logits for them."""
    [source] = resolve_models([RESNET], Settings())
    target = preprocess.ImageInput("pixel_values", "float32", 1, 3, (224, 224), channels_last=False)
    decoded = [images.decode((photos.FOLDER / name).read_bytes()) for name in photos.NAMES]
    inputs = {
        target.name: np.concatenate([preprocess.to_tensor(image, target, source.image) for image in decoded])
    }
    model = source.read()
    return model, inputs, reference(model, inputs)["logits"]


@pytest.fixture(scope="module")
def servers():
    # With no delay, the GPU answers each request before a Python client sends the next, and none merge.
    pinned = ("--l2-pinning", "on", "--max-batch-delay", "20ms")
    with serving(*FLAGS, *pinned) as on, serving(*FLAGS, "--l2-pinning", "off") as off:
        yield {"on": on, "off": off}


@pytest.mark.parametrize("precision", TOLERANCE)
def test_photos_get_onnx_runtimes_class_and_logits(cuda, resnet, precision):
    model, inputs, expected = resnet
    with loaded(cuda, model, [1, 5], precision) as (on_device, _):
        together = on_device.program_for(5).infer(inputs)["logits"]
        alone = [
            on_device.program_for(1).infer({"pixel_values": x[None]})["logits"][0]
            for x in inputs["pixel_values"]
        ]
    errors = [
        relative_error(row, truth)
        for rows in (together, alone)
        for row, truth in zip(rows, expected, strict=True)
    ]
    print(f"largest relative L2 error in {precision}: {max(errors):.2e}")
    assert max(errors) < TOLERANCE[precision]
    assert together.argmax(1).tolist() == np.argmax(alone, 1).tolist() == expected.argmax(1).tolist()


def test_a_photo_is_classified_by_one_graph_replay(servers):
    server = servers["on"]
    before = server.metric("graph_replays_total")
    [best] = server.http.post("/v2/models/r18/image?top=1", content=photos.CAT.read_bytes()).json()[
        "predictions"
    ]
    assert best["index"] in photos.CAT_CLASSES
    assert "cat" in best["label"]
    assert server.metric("graph_replays_total") == before + 1
    assert server.metric("model_info", device="cuda:0", precision="fp16", reason="gpu") == 1
    assert server.metric("gpu_memory_used_bytes", device="cuda:0") > server.metric("weight_bytes")


def test_two_starts_give_the_same_kernels_and_bits_with_pinning_on_or_off(servers, resnet):
    plans = [server.http.get("/v2/models/r18/plan").json() for server in servers.values()]
    assert plans[0]["programs"] == plans[1]["programs"]
    on, off = (triton_infer(server, "r18", resnet[1]).as_numpy("logits") for server in servers.values())
    assert on.tobytes() == off.tobytes()


@pytest.mark.parametrize("mode", ["on", "off"])
def test_metrics_agree_with_the_driver_and_the_graphs(cuda, servers, resnet, mode):
    from tests.gpu.load.test_l2_pinning import limit, windows

    server = servers[mode]
    with loaded(cuda, resnet[0], [1], "fp16", l2_mode=mode) as (instance, plan):
        [(_, window)] = windows(instance)
        assert server.metric("l2_set_aside_bytes") == limit()
    assert server.metric("l2_window_bytes") == window.nbytes == {"on": plan.weight_bytes, "off": 0}[mode]
    assert server.metric("l2_window_persisting_ratio") == window.ratio
    assert server.metric("l2_pinning_active") == (mode == "on")
    assert server.metric("l2_max_set_aside_bytes") == cuda.l2.max_set_aside_bytes
    assert server.metric("l2_info", mode=mode, reason={"on": "forced", "off": "disabled"}[mode]) == 1


def test_metrics_name_each_convolutions_kernel_as_the_plan_does(servers):
    programs = servers["on"].http.get("/v2/models/r18/plan").json()["programs"]
    steps = [(p["shape"], s) for p in programs for s in p["steps"]]
    labels = [sample.labels for sample in servers["on"].samples("conv_plan_info")]
    assert len(programs) == 4
    assert {(label["shape"], label["layer"], label["provider"], label["algorithm"]) for label in labels} == {
        (shape, node, step["provider"], step["algorithm"])
        for shape, step in steps
        for node in step["nodes"]
        if ("conv" in node or "downsample" in node or node == "fc") and not node.endswith("/pack")
    }
    assert len(labels) == 4 * 21


def test_64_callers_get_their_own_answers_and_1000_requests_allocate_nothing(cuda, servers, resnet):
    server, (model, inputs, _) = servers["on"], resnet
    noise = random_inputs(model, 64)["pixel_values"]
    images = np.resize(inputs["pixel_values"], noise.shape) + noise / 2
    expected = reference(model, {"pixel_values": images})["logits"]
    before = server.metric("device_allocations"), cuda.free_bytes()
    batches = server.metric("batch_size_count")
    answers = call_concurrently(
        server, "r18", [{"pixel_values": image[None]} for image in images], repeats=16
    )
    for caller, results in enumerate(answers):
        for result in results:
            errors = [relative_error(result.as_numpy("logits")[0], row) for row in expected]
            assert np.argmin(errors) == caller
            assert errors[caller] < TOLERANCE["fp16"]
    assert (server.metric("device_allocations"), cuda.free_bytes()) == before
    assert server.metric("batch_size_count") - batches < 64 * 16


def test_a_request_over_the_largest_bucket_is_split(servers, resnet):
    _, inputs, expected = resnet
    many = {"pixel_values": np.tile(inputs["pixel_values"], (4, 1, 1, 1))}
    logits = triton_infer(servers["off"], "r18", many).as_numpy("logits")
    assert relative_error(logits, np.tile(expected, (4, 1))) < TOLERANCE["fp16"]


def test_auto_puts_only_the_uncovered_model_on_the_cpu_and_cuda_refuses_it(tmp_path):
    b = Builder()
    models = {"odd": b.model(b.Atan(b.input("N", 4), name="y")), "fixed": residual_network(3)}
    paths = [save(model, tmp_path / f"{name}.onnx") for name, model in models.items()]
    with serving(*paths) as server:
        assert server.metric("model_info", model="odd", device="cpu", reason="unsupported_operator") == 1
        assert server.metric("model_info", model="fixed", device="cuda:0", precision="tf32") == 1
        assert "the Atan node 'y' needs the host" in server.log
        for name, model in models.items():
            inputs = random_inputs(model)
            assert (
                relative_error(outputs_of(server.infer(name, inputs))["y"], reference(model, inputs)["y"])
                < 5e-3
            )
    refused = convserve("plan", paths[0], "--device", "cuda")
    assert refused.returncode == 1
    assert "Atan" in refused.stderr


def test_an_engine_that_cannot_use_the_gpu_keeps_no_context_on_it(cuda):
    script = """
import time
from gpu.device import discovery
from cuda.bindings.driver import cuDevicePrimaryCtxGetState as state

def becomes(is_active):
    return any(state(0)[2] == is_active or time.sleep(0.05) for _ in range(1200))

discovery.start_driver(0)
assert becomes(1)
try:
    discovery.open_gpu(999, None)
except discovery.NoDeviceError:
    assert becomes(0)
    print("released")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "released\n"


def test_plan_and_doctor_describe_the_gpu(cuda, tmp_path):
    path = save(residual_network(), tmp_path / "net.onnx")
    document = json.loads(convserve("plan", path, "--max-batch-size", "2", "--json").stdout)
    assert (document["device"], len(document["programs"])) == ("cuda:0", 2)
    table = convserve("plan", path, "--max-batch-size", "1").stdout
    assert all(step["algorithm"] in table for step in document["programs"][0]["steps"])
    doctor = convserve("doctor")
    assert doctor.returncode == 0, doctor.stdout
    assert cuda.description in doctor.stdout
    assert "can be set aside" in doctor.stdout


def test_tune_stores_what_a_frozen_server_and_the_diff_then_use(tmp_path):
    path = save(model := bottlenecks(), tmp_path / "net.onnx")
    flags = ["--precision", "fp16", "--max-batch-size", "1", "--plan-store", tmp_path / "plans"]
    assert "frozen" in convserve("plan", path, *flags, "--planner", "tuned", "--frozen-plans").stderr
    tuned = convserve("tune", path, *flags)
    assert tuned.returncode == 0, tuned.stderr
    with serving(path, *flags, "--planner", "tuned", "--frozen-plans") as server:
        inputs = random_inputs(model)
        error = relative_error(outputs_of(server.infer("net", inputs))["y"], reference(model, inputs)["y"])
        assert error < TOLERANCE["fp16"]
        assert server.metric("rejected_kernels", reason="wrong_result") == 0
        stem = server.http.get("/v2/models/net/plan").json()["programs"][0]["steps"][0]
    diff = convserve(
        "plan", path, *flags, "--planner", "tuned", "--deny", stem["algorithm"], "--diff", "--json"
    )
    assert (json.loads(diff.stdout)[0]["before"], stem["time_us"] > 0) == ([stem["algorithm"]], True)


def test_servers_that_start_together_tune_once_and_choose_the_same_kernels(tmp_path):
    flags = ["--precision", "fp16", "--max-batch-size", "1", "--planner", "tuned", "--plan-store", tmp_path]
    path = save(bottlenecks(), tmp_path / "net.onnx")
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: convserve("plan", path, "--json", *flags), range(2)))
    assert sorted("Checking and timing" in result.stderr for result in results) == [False, True]
    first, second = (json.loads(result.stdout)["programs"] for result in results)
    assert first == second


def test_conv_checks_and_times_both_providers():
    shape = ["-n", "2", "-c", "64", "-k", "32", "--size", "9x7", "--precision", "bf16"]
    result = convserve("conv", *shape, "--json")
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    assert {row["provider"] for row in rows if row["time_us"]} == {"cudnn", "triton"}
    assert not [row for row in rows if row["provider"] == "triton" and row["rejected"]]


def test_a_server_under_a_memory_limit_splits_what_its_lost_buckets_would_have_held(resnet):
    _, inputs, expected = resnet
    with serving(*FLAGS, "--memory-limit", "36MiB", "--l2-pinning", "off") as server:
        assert "r18 gives up batch sizes 4, 8" in server.log
        assert server.metric("memory_predicted_bytes") <= server.metric("memory_limit_bytes") == 36 << 20
        assert (server.metric("max_batch_size"), server.metric("memory_given_up", what="buckets")) == (2, 1)
        assert (
            relative_error(triton_infer(server, "r18", inputs).as_numpy("logits"), expected)
            < TOLERANCE["fp16"]
        )


def test_answers_keep_their_bits_while_another_model_is_loaded_measured_and_unloaded(tmp_path, resnet):
    save(perceptron((1024, 2048, 512)), tmp_path / "mlp" / "1" / "model.onnx")
    photo = {"pixel_values": resnet[1]["pixel_values"][:1]}
    flags = [*FLAGS, "--max-batch-size", "1", "--model-control", "--plan-store", tmp_path / ".plans"]
    with serving(tmp_path, *flags) as server:
        with traffic(lambda: triton_infer(server, "r18", photo).as_numpy("logits").tobytes()) as answers:
            for action in ("load", "unload", "load"):
                assert server.change(action, "mlp").status_code == 200
        assert len(set(answers)) == 1
        assert len(server.samples("l2_measured_gain_ratio")) == 4
        plans = server.http.get("/status/plans").json()["models"]
        assert all(min(times) > 0 for model in plans for times in model["plan"]["profiles"].values())
