"""The kinds of answer. Each value of --task is a module here, whose `TASK` is its class."""

from importlib import import_module
from typing import get_args

from gpu.errors import InputError
from service.config.settings import TaskName
from service.models.description import ModelDescription
from service.tasks.preprocess import ImageInput, image_input
from service.tasks.task import PredictTask

TASKS: dict[str, type[PredictTask]] = {
    name: import_module(f"{__name__}.{name}").TASK for name in get_args(TaskName) if name != "auto"
}


def image_input_of(model: ModelDescription) -> ImageInput:
    """The model's image input. Raises InputError if it has none, or its images cannot be preprocessed."""
    target = image_input(model.signature)
    if model.image_problem:
        raise InputError(
            f"images cannot be preprocessed as the model's library does ({model.image_problem}); "
            "send tensors to /infer, or give the model's image settings in the config file"
        )
    return target


def task_of(model: ModelDescription) -> PredictTask:
    """The model's task: the one that is set, or declared, or else implied. Raises InputError if there is
    none, or the model does not fit it."""
    image_input_of(model)
    declared = (task for task in TASKS.values() if task.is_declared(model))
    implied = (task for task in TASKS.values() if task.is_implied(model))
    if not (task := TASKS.get(model.task) or next(declared, None) or next(implied, None)):
        raise InputError(
            f"the model's task cannot be told from its files or its outputs, {model.output_list}; "
            f"start the server with --task, which is one of {', '.join(TASKS)}"
        )
    return task(model)
