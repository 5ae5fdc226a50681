"""From a MODEL argument to files on this machine."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from gpu.errors import ModelError, UserError
from gpu.graph.onnx_file import read_model
from service.models.hub import HubReference, download
from service.models.image_settings import ImageSettings, read_image_settings
from service.models.labels import read_labels
from service.models.resnet import WEIGHTS_FILE, build_resnet, is_resnet
from service.settings import ModelSettings, Settings
from service.text_files import read_json_object

log = logging.getLogger(__name__)

DEFAULT_MODEL = "hf:microsoft/resnet-50"
_RESNET_SIZE = (224, 224)


@dataclass(frozen=True)
class ModelSource:
    """`path` is an ONNX file, or a folder of ResNet safetensors."""

    name: str
    path: Path
    settings: ModelSettings
    image: ImageSettings
    labels: Mapping[int, str]
    version: str = "1"

    def read(self) -> onnx.ModelProto:
        if self.path.is_dir():
            return build_resnet(self.path, self.image.size or _RESNET_SIZE)
        return read_model(self.path)


def resolve_models(arguments: Sequence[str], settings: Settings) -> list[ModelSource]:
    """With no arguments: the config file's models, or else the default one."""
    configured = {name: model.source for name, model in settings.models.items() if model.source}
    if arguments:
        named = [(text, configured[text]) if text in configured else _split(text) for text in arguments]
    else:
        named = list(configured.items()) or [_split(DEFAULT_MODEL)]
    names = [name for name, _ in named]
    for name in names:
        if not name or "/" in name:
            raise UserError(f"{name!r} cannot be a model's name, since it is part of a URL; give NAME=MODEL")
        if names.count(name) > 1:
            raise UserError(f"two models are named {name!r}; tell them apart with NAME=MODEL")
    for name in sorted(settings.models.keys() - configured.keys() - set(names)):
        log.warning("The config file has settings for %r, but the models are %s.", name, ", ".join(names))
    return [_resolve(name, where, settings.for_model(name)) for name, where in named]


def _split(argument: str) -> tuple[str, str]:
    name, equals, where = argument.partition("=")
    if equals and "/" not in name and not Path(argument).exists():
        return name, where
    if argument.startswith("hf:"):
        return HubReference.parse(argument).name, argument
    path = Path(argument)
    return path.resolve().name if path.is_dir() else path.stem, argument


def _resolve(name: str, where: str, settings: ModelSettings) -> ModelSource:
    if where.startswith("hf:"):
        log.info("Fetching %s", where)
        path, folder = download(HubReference.parse(where))
    else:
        path, folder = _local(Path(where).expanduser().absolute())
    image = read_image_settings(folder, settings.image)
    return ModelSource(name, path, settings, image, read_labels(folder, settings.labels))


def _local(path: Path) -> tuple[Path, Path]:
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
