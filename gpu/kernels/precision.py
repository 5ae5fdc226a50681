"""Element types, the arithmetic of products, and the precisions that a user can ask for."""

from enum import StrEnum
from typing import Any

import ml_dtypes
import numpy as np

from gpu.graph.tensors import Array

DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    **{np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefd"},
}
_NARROW_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "int8": "int8"}


class Math(StrEnum):
    """The arithmetic of one step's products. TF32X3 makes each of three TF32 products, and is nearly as
    exact as float32. INT8 sums in int32."""

    FP32 = "fp32"
    TF32 = "tf32"
    TF32X3 = "tf32x3"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"

    @property
    def dtype(self) -> str:
        """The type of the operands that it multiplies."""
        return _NARROW_DTYPES.get(self, "float32")

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    def round_weights(self, weights: Array) -> Array:
        """Rounds to nearest. Tensor cores would truncate a float32 to TF32, which biases every sum."""
        with np.errstate(over="ignore"):
            stored = weights.astype(DTYPES[self.dtype], order="C")
        if self is not Math.TF32:
            return stored
        rounded = ((stored.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
        return np.where(np.isfinite(stored), rounded, stored)


class Precision(StrEnum):
    """A value of --precision: the policy that `gpu.plan.types` turns into each operand's type."""

    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"

    @property
    def math(self) -> Math:
        """The arithmetic of its floats. Under INT8, that is of the layers that are not quantised."""
        if self is Precision.INT8:
            return Math.FP16
        return Math(self.value)
