"""The four precisions: how each stores a number, and how it multiplies."""

from enum import StrEnum
from typing import Any

import ml_dtypes
import numpy as np

from gpu.graph.tensors import Array

DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    **{np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefd"},
}


class Precision(StrEnum):
    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"

    @property
    def dtype(self) -> str:
        return "float16" if self == "fp16" else "bfloat16" if self == "bf16" else "float32"

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    def round_weights(self, weights: Array) -> Array:
        """Tensor cores cut a float32 down to TF32, which biases every sum toward zero. Round it instead."""
        with np.errstate(over="ignore"):
            stored = weights.astype(DTYPES[self.dtype], order="C")
        if self is not Precision.TF32:
            return stored
        rounded = ((stored.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
        return np.where(np.isfinite(stored), rounded, stored)
