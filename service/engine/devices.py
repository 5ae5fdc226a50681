"""The GPU and the session's options that the settings name."""

from typing import TYPE_CHECKING

from gpu.device.discovery import open_gpu
from gpu.errors import NoDeviceError, UserError
from gpu.load.options import Options
from service.config.settings import Settings

if TYPE_CHECKING:
    from gpu.device.cuda.device import CudaDevice


def open_device(settings: Settings) -> "CudaDevice":
    return open_gpu(settings.gpu_indices[0], settings.cache_dir)


def refuse_cpu(settings: Settings, command: str) -> None:
    """Raises UserError if a command that needs a GPU was given --device cpu."""
    if settings.devices[0] == "cpu":
        raise UserError(f"{command} measures time on a GPU, so it cannot run with --device cpu")


def require_device(settings: Settings, command: str) -> "CudaDevice":
    """Opens the GPU for a command that cannot work without one."""
    refuse_cpu(settings, command)
    try:
        return open_device(settings)
    except NoDeviceError as error:
        raise UserError(f"{command} measures time on a GPU, but {error}") from error


def session_options(settings: Settings) -> Options:
    """Translates the settings into the options of a GPU session."""
    return Options(
        planner=settings.planner,
        workspace_limit=settings.workspace_limit,
        memory_limit=settings.memory_limit,
        deny=settings.deny,
        l2_mode=settings.l2_pinning,
        l2_budget=settings.l2_budget,
        store=settings.plan_folder,
        frozen=settings.frozen_plans,
        tune_seconds=settings.tune_budget,
        profile=True,
        host_limit=settings.host_weight_limit,
    )
