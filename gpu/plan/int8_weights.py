"""The constant operands of a convolution in INT8."""

from typing import Any

import numpy as np

from gpu.graph.ir import Conv, WeightQuantization
from gpu.graph.tensors import Array, Quantization
from gpu.kernels.fusions import InputZeroPoint, WeightZeroPoint
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem
from gpu.plan.requantize import Requantized
from gpu.plan.weights import Weight, content_key, filter_peaks, identity_key, lay_out_filters, vector_weight


def int8_weights(
    layer: str,
    conv: Conv,
    problem: ConvProblem,
    x: Quantization,
    epilogue: Requantized,
    memo: dict[object, Any],
) -> tuple[ConvProblem, dict[str, Weight]]:
    """The problem with the fusions that its zero points need, and its weights by role.

    The kernel sums x's integers as they are stored. The bias takes off what x's zero point adds to that.
    """
    scales, zeros = conv.weight_quantization or _symmetric(filter_peaks(layer, conv, memo))
    factor = x.scale * scales.astype(np.float64) * conv.epilogue.scale * epilogue.factor
    shift = conv.epilogue.bias * epilogue.factor + epilogue.constant
    key, operands = (layer, identity_key(conv.weight), content_key(scales)), problem.operands()

    def centred() -> Array:
        return np.asarray(np.rint(conv.weight / scales[:, None, None, None]), np.int16)

    def filters() -> Array:
        laid_out = lay_out_filters(centred(), conv.groups, problem)
        stored = laid_out if problem.is_depthwise else laid_out + zeros[:, None, None, None]
        return np.ascontiguousarray(stored, problem.types.w)

    def bias() -> Array:
        excess = x.zero_point * centred().sum((1, 2, 3), np.int64) if x.zero_point else 0
        return np.asarray(shift - excess * factor, np.float32)

    bias_key = *key, content_key(factor), content_key(shift), x.zero_point
    weights = {
        "w": Weight((*key, problem.x.c), operands["w"].nbytes, filters),
        "scale": vector_weight(layer, "scale", factor, Math.FP32),
        "bias": Weight(bias_key, operands["bias"].nbytes, bias),
    }
    if conv.epilogue.vectors:
        weights["vectors"] = vector_weight(layer, "vectors", np.stack(conv.epilogue.vectors), Math.FP32)
    if x.zero_point and any(conv.window.pad_before + conv.window.pad_after):
        problem, nbytes = problem.fusing(InputZeroPoint()), InputZeroPoint.BYTES
        weights["padding"] = Weight(
            (layer, "padding", x.zero_point), nbytes, lambda: np.full(nbytes, x.zero_point, np.int8)
        )
    if zeros.any() and not problem.is_depthwise:
        problem = problem.fusing(WeightZeroPoint())
        weights["w_zero"] = Weight((*key, "zero"), 4 * len(zeros), lambda: zeros.astype(np.int32))
    return problem, weights


def _symmetric(peaks: Array) -> WeightQuantization:
    scales = np.where(peaks > 0, peaks.astype(np.float32) / 127, 1).astype(np.float32)
    return WeightQuantization(scales, np.zeros(len(peaks), np.int32))
