"""Resolves MODEL arguments to files on this machine."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from gpu.errors import ModelError, UserError
from gpu.graph.onnx_file import read_model
from service.config.image import ImageSettings
from service.config.settings import ModelSettings, Settings
from service.config.text_files import read_json_object
from service.models.hub import HubReference, download
from service.models.image_settings import read_image_settings
from service.models.labels import read_labels
from service.models.repository import is_model_folder, is_repository, model_folders, served_versions
from service.models.resnet import WEIGHTS_FILE, build_resnet, is_resnet
from service.models.triton_config import FILE_NAME, read_triton_config

log = logging.getLogger(__name__)

DEFAULT_MODEL = "hf:microsoft/resnet-50"
_RESNET_SIZE = (224, 224)


@dataclass(frozen=True)
class ModelSource:
    """One version of a model, with its files and settings. `path` is an ONNX file, or a folder of ResNet
    safetensors. A model from a repository is `versioned`, and its config.pbtxt may have `ignored_fields`."""

    name: str
    path: Path
    settings: ModelSettings
    image: ImageSettings
    labels: Mapping[int, str]
    version: str = "1"
    versioned: bool = False
    ignored_fields: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        """Its name in messages, with the version if it is from a repository."""
        return f"{self.name}/{self.version}" if self.versioned else self.name

    def read(self) -> onnx.ModelProto:
        if self.path.is_dir():
            return build_resnet(self.path, self.image.size or _RESNET_SIZE)
        return read_model(self.path)


def resolve_models(arguments: Sequence[str], settings: Settings) -> list[ModelSource]:
    """Resolves the MODEL arguments. With none, it takes the config file's models, or else the default one."""
    configured = {name: model.source for name, model in settings.models.items() if model.source}
    folders = model_folders(repositories := repositories_among(arguments))
    others = [text for text in arguments if _absolute(text) not in repositories]
    named = [(text, configured[text]) if text in configured else _split(text) for text in others]
    if not arguments:
        named = list(configured.items()) or [_split(DEFAULT_MODEL)]
    _check_names([*(name for name, _ in named), *folders], settings)
    named += [(name, str(folder)) for name, folder in _to_load(folders, settings).items()]
    if not named and not settings.model_control:
        raise UserError(f"{arguments[0]} has no model; put one at NAME/1/model.onnx in it")
    return [source for name, where in named for source in _resolve(name, where, settings)]


def resolve_one(argument: str, settings: Settings, command: str) -> ModelSource:
    """Resolves the argument of a command that takes exactly one model."""
    first, *others = sources = resolve_models(
        [argument], settings.model_copy(update={"model_control": False})
    )
    if others:
        titles = ", ".join(source.title for source in sources)
        raise UserError(f"{command} takes one model, and {argument} has {titles}; name one's folder or file")
    return first


def repositories_among(arguments: Sequence[str]) -> list[Path]:
    return list(dict.fromkeys(path for path in map(_absolute, arguments) if is_repository(path)))


def resolve_versions(name: str, folder: Path, settings: Settings) -> list[ModelSource]:
    """Resolves the versions to serve of a repository's model. Labels and image settings may be in the model's
    folder or in a version's."""
    config, sources = read_triton_config(folder), []
    own = settings.for_model(name, config.settings)
    for version, where in served_versions(folder, config).items():
        path, places = _local(where)[0], (folder / version, folder)
        image = read_image_settings(_first_with(places, "preprocessor_config.json", "config.json"), own.image)
        labels = read_labels(_first_with(places, "labels.txt"), own.labels)
        sources.append(ModelSource(name, path, own, image, labels, version, True, config.ignored))
    if config.ignored:
        log.info("%s: these fields of %s are ignored: %s.", name, FILE_NAME, ", ".join(config.ignored))
    return sources


def _first_with(folders: Sequence[Path], *files: str) -> Path:
    """Finds the first folder that has one of the files, tried in order. It defaults to the first folder."""
    return next((f for name in files for f in folders if (f / name).exists()), folders[0])


def _check_names(names: Sequence[str], settings: Settings) -> None:
    for name in names:
        if not name or "/" in name:
            raise UserError(f"{name!r} cannot be a model's name, since it is part of a URL; give NAME=MODEL")
        if names.count(name) > 1:
            raise UserError(f"two models are named {name!r}; tell them apart with NAME=MODEL")
    for name, model in settings.models.items():
        if not model.source and name not in names:
            log.warning("The config file has settings for %r, but the models are %s.", name, ", ".join(names))


def _to_load(folders: Mapping[str, Path], settings: Settings) -> dict[str, Path]:
    """Picks the folders that --load-model names, or else all but those for Triton's other backends."""
    for name in settings.load_model:
        if name not in folders:
            raise UserError(f"--load-model names {name!r}, but the repositories have {list(folders)}")
    wanted = {name: folders[name] for name in settings.load_model or folders}
    for name, folder in () if settings.load_model else folders.items():
        if backend := read_triton_config(folder).other_backend:
            log.warning("Leaving out %s, which is for Triton's %s.", name, backend)
            del wanted[name]
    return wanted


def _absolute(where: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(where)))  # noqa: PTH100, PTH111 (".." goes, links stay)


def _split(argument: str) -> tuple[str, str]:
    """Splits an argument into the model's name and its location."""
    name, equals, where = argument.partition("=")
    if equals and "/" not in name and not Path(argument).exists():
        return name, where
    if argument.startswith("hf:"):
        return HubReference.parse(argument).name, argument
    path = Path(argument)
    return path.resolve().name if path.is_dir() else path.stem, argument


def _resolve(name: str, where: str, settings: Settings) -> list[ModelSource]:
    if where.startswith("hf:"):
        log.info("Fetching %s", where)
        path, folder = download(HubReference.parse(where))
    elif is_model_folder(local := _absolute(where)) and not any(local.glob("*.onnx")):
        return resolve_versions(name, local, settings)
    elif folders := model_folders([local] if is_repository(local) else []):
        if name not in folders:
            raise UserError(f"{where} is a repository with no {name!r}; name one of {list(folders)}, or none")
        return resolve_versions(name, folders[name], settings)
    else:
        path, folder = _local(local)
    own = settings.for_model(name)
    return [
        ModelSource(name, path, own, read_image_settings(folder, own.image), read_labels(folder, own.labels))
    ]


def _local(path: Path) -> tuple[Path, Path]:
    """Finds the model at a local path, and the folder of its side files."""
    if not path.exists():
        raise ModelError(f"there is no {path}; give an ONNX file, a folder, or hf:OWNER/REPO")
    if not path.is_dir():
        return path, path.parent
    if (path / WEIGHTS_FILE).exists() and is_resnet(read_json_object(path / "config.json")):
        return path, path
    files = sorted(path.glob("*.onnx"))
    if len(files) != 1:
        raise ModelError(
            f"{path} must hold one ONNX file, or a ResNet's config.json and {WEIGHTS_FILE}; "
            f"it has {len(files)} ONNX files"
        )
    return files[0], path
