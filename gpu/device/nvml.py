"""Readings from NVML, which needs no CUDA context."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

# A reading's name, what it is, and how to take it from a device handle.
READINGS: dict[str, tuple[str, Callable[[Any], float]]] = {
    "memory_used_bytes": ("Device memory in use", lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used),
    "memory_total_bytes": ("Device memory in all", lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total),
    "utilization_ratio": (
        "Share of the time that a kernel was running",
        lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    ),
    "power_watts": ("Power draw", lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
    "power_limit_watts": ("Power limit", lambda gpu: pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000),
    "temperature_celsius": (
        "Core temperature",
        lambda gpu: pynvml.nvmlDeviceGetTemperatureV(gpu, pynvml.NVML_TEMPERATURE_GPU),
    ),
    "sm_clock_hertz": (
        "Multiprocessor clock",
        lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM) * 1e6,
    ),
}


class Monitor:
    """Reads one GPU's sensors. It finds the GPU by UUID, since NVML and CUDA number devices differently."""

    def __init__(self, uuid: str) -> None:
        self._gpu = None
        for prefix in ("GPU", "MIG"):
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._gpu = pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}")
                break

    def read(self) -> dict[str, float]:
        """The readings that this GPU and driver offer."""
        values = {}
        for name, (_, take) in READINGS.items() if self._gpu else ():
            with suppress(pynvml.NVMLError):
                values[name] = float(take(self._gpu))
        return values

    def processes(self) -> int:
        """How many processes have a compute context on the GPU, or 0 if the driver does not tell. They are
        only counted, since in a container their ids are the host's."""
        with suppress(pynvml.NVMLError):
            return len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._gpu)) if self._gpu else 0
        return 0


def driver_version() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None
