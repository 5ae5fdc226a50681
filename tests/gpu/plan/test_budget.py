"""The footprint, against what NVML showed on an H100 for the plans of `scripts/bench_memory.py`."""

import pytest

from gpu.plan.budget import MemoryRequirement, footprint

RESNET_18 = MemoryRequirement(23_396_352, 38_535_168, 2_097_152, 120, uses_cudnn=True)
RESNET_50 = MemoryRequirement(51_088_128, 141_295_616, 2_097_152, 282, uses_cudnn=True)
EFFICIENTNET = MemoryRequirement(10_564_096, 96_344_064, 3_932_160, 423)
MOBILENET = MemoryRequirement(10_969_600, 64_225_280, 1_966_080, 369)
SMALL_MOBILENET = MemoryRequirement(5_099_520, 32_112_640, 524_288, 285)
RESNET_18_AT_BATCH_1 = MemoryRequirement(23_396_352, 1_204_224, 1_703_936, 18)


@pytest.mark.parametrize(
    ("needs", "mebibytes"),
    [
        ([RESNET_18_AT_BATCH_1], 32),
        ([SMALL_MOBILENET], 42),
        ([RESNET_18], 70),
        ([MOBILENET], 80),
        ([EFFICIENTNET], 112),
        ([RESNET_50], 196),
        ([RESNET_18, RESNET_50, EFFICIENTNET, MOBILENET], 264),
    ],
)
def test_the_total_agrees_with_the_readings_that_it_was_fitted_to(needs, mebibytes):
    assert footprint(needs).total_bytes == pytest.approx(mebibytes << 20, rel=0.05)
