"""Applies a model's settings for precision to its request: `auto`, named layers, and calibration."""

import difflib
import logging

import onnx

from gpu.errors import ModelError
from gpu.graph import ir
from gpu.graph.network import Network
from gpu.graph.onnx_file import file_precision
from gpu.kernels.precision import Math, Precision
from gpu.plan.calibration import Calibration, with_calibration
from gpu.plan.int8_storage import has_int8_kernel, is_quantized
from gpu.plan.planner import ModelRequest
from gpu.plan.store.keys import calibration_key
from gpu.plan.store.records import PlanStore
from gpu.progress import Progress
from gpu.tuning.calibration import calibrate
from gpu.tuning.emulation import layer_roundings
from service.config.settings import ModelSettings, Settings
from service.engine.datasets import Dataset, NoInputsError
from service.models.source import ModelSource

log = logging.getLogger(__name__)

MAX_CALIBRATION_INPUTS = 512


def model_precision(settings: ModelSettings, model: onnx.ModelProto, network: Network) -> Precision:
    if settings.precision != "auto":
        return Precision(settings.precision)
    if _is_quantized(network):
        return Precision.INT8
    return Precision.FP16 if file_precision(model) == "fp16" else Precision.TF32


def with_configured_layers(request: ModelRequest, settings: ModelSettings) -> ModelRequest:
    """The request with the precisions that the config gives layers. Raises ModelError for a wrong one."""
    layers = {
        node.name: node
        for graph in request.network.graphs.values()
        for node in graph.nodes
        if isinstance(node.op, ir.Conv | ir.Pool | ir.MatMul | ir.Attention)
    }
    for name, precision in settings.layer_precisions.items():
        if name not in layers:
            close = "".join(
                f"; did you mean {each!r}?" for each in difflib.get_close_matches(name, layers, 1)
            )
            raise ModelError(
                f"layer_precisions names {name!r}, which is none of the convolutions, products and pools "
                f"that `convserve plan` lists{close}"
            )
        if precision == "int8" and request.precision is not Precision.INT8:
            raise ModelError(f"layer_precisions has int8 for {name!r}, which needs --precision int8")
        if precision == "int8" and not has_int8_kernel(layers[name]):
            raise ModelError(f"layer_precisions has int8 for {name!r}, which has no 8-bit kernel")
    configured = {name: Precision(precision) for name, precision in settings.layer_precisions.items()}
    return request.with_layers(configured, "configured")


def calibrated(
    request: ModelRequest, source: ModelSource, server: Settings, progress: Progress
) -> ModelRequest:
    """The request with its scales, if it is for a float file in INT8. Raises ModelError if there are none."""
    if request.precision is Precision.INT8 and not _is_quantized(request.network):
        request = with_calibration(request, _calibration(request, source, server, progress))
        if not any(each.math is Math.INT8 for each in layer_roundings(request).values()):
            log.warning(
                "%s runs wholly in fp16, since each layer would be slower in INT8 or lose too much.",
                source.title,
            )
        return request
    if source.settings.calibration:
        cause = (
            "its file is quantised" if request.precision is Precision.INT8 else "that needs --precision int8"
        )
        log.warning("%s does not use --calibration: %s.", source.title, cause)
    return request


def _calibration(
    request: ModelRequest, source: ModelSource, server: Settings, progress: Progress
) -> Calibration:
    """The stored calibration, unless the folder or the method differs from that one's."""
    settings, key = source.settings, calibration_key(request.network)
    store = PlanStore(server.plan_folder, "any GPU", {}, server.frozen_plans)
    stored, method = store.peek(key), settings.calibration_method
    if stored and method not in (None, stored.method) and (store.frozen or not settings.calibration):
        raise ModelError(
            f"its stored ranges are by {stored.method}; for {method}, give --calibration FOLDER "
            "without --frozen-plans"
        )
    if stored and (store.frozen or not settings.calibration):
        log.info("%s uses the ranges in the plan store, from %d inputs.", source.title, stored.samples)
        return stored
    store.refuse_if_frozen("calibration")
    if not settings.calibration:
        raise ModelError(
            "--precision int8 needs --calibration FOLDER, with real images or .npy files, since "
            f"{server.plan_folder} has no ranges for this model"
        )
    dataset = Dataset(settings.calibration, "--calibration", request.network.signature, source.image)
    try:
        data = dataset.digest(MAX_CALIBRATION_INPUTS)
        if stored and stored.data == data and method in (None, stored.method):
            return stored
        inputs = dataset.inputs("Calibrating", progress, MAX_CALIBRATION_INPUTS)
        calibration = calibrate(request, inputs, method or "percentile", data, progress)
    except NoInputsError as error:
        if not stored or method not in (None, stored.method):
            raise
        log.warning("%s. %s uses the ranges in the plan store.", error, source.title)
        return stored
    log.info("Calibrated %s on %d inputs, by %s.", source.title, calibration.samples, calibration.method)
    store.save(key, calibration)
    return calibration


def _is_quantized(network: Network) -> bool:
    return any(map(is_quantized, network.graphs.values()))
