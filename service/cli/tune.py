"""`convserve tune`: measures the candidate kernels and stores the winners."""

from collections.abc import Sequence

from service.cli.plan import plan_models
from service.config.settings import Settings
from service.engine.devices import refuse_cpu
from service.models.source import ModelSource


def tune_models(sources: Sequence[ModelSource], settings: Settings) -> list[str]:
    """Tunes the models and returns a summary. It fails if there is no GPU, or a model cannot use one."""
    refuse_cpu(settings, "tune")
    device = "cuda" if settings.device == "auto" else settings.device
    tuning = settings.model_copy(update={"planner": "tuned", "frozen_plans": False, "device": device})
    where = f"The measurements are in {settings.plan_folder}. Serve with --planner tuned to use them."
    return [*plan_models(sources, tuning).summary(), where]
