"""Which compute capability a GPU is planned and compiled for."""

import pytest

from gpu.device.architectures import usable_arch
from gpu.errors import DeviceError


@pytest.mark.parametrize("arch", [75, 130])
def test_a_gpu_that_cannot_be_targeted_is_named(arch):
    with pytest.raises(DeviceError, match=f"Some GPU has compute capability {arch / 10}"):
        usable_arch("Some GPU", arch)


def test_only_an_older_architecture_can_be_asked_for(monkeypatch):
    monkeypatch.delenv("TRITON_OVERRIDE_ARCH", raising=False)
    assert usable_arch("H100", 90) == 90
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm80")
    assert usable_arch("H100", 90) == 80
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm90")
    with pytest.raises(DeviceError, match="A100 can run sm80"):
        usable_arch("A100", 80)
