"""Resolves MODEL arguments to files on this machine."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from gpu.errors import ModelError, UserError
from gpu.graph.onnx_file import read_model
from service.config.image import ImageSettings
from service.config.settings import ModelSettings, Settings
from service.config.text_files import read_json_object
from service.models.export import exported
from service.models.fingerprints import Fingerprint, require_unchanged, take_fingerprints
from service.models.hub import HubReference, download
from service.models.image_settings import read_image_settings
from service.models.labels import read_label_file, read_labels, read_numbered_labels
from service.models.metadata import EmbeddedMetadata, read_metadata
from service.models.optional_inputs import read_defaults, remove_defaults
from service.models.repository import is_model_folder, is_repository, model_folders, served_versions
from service.models.resnet import WEIGHTS_FILE, build_resnet, is_resnet
from service.models.triton_config import FILE_NAME, UnsupportedConfigError, read_triton_config
from service.protocol.interface import InterfaceConfig

log = logging.getLogger(__name__)

DEFAULT_MODEL = "hf:microsoft/resnet-50"
_RESNET_SIZE = (224, 224)


@dataclass(frozen=True)
class ModelSource:
    """One version of a model, with its files and settings. `path` is an ONNX file, or a folder of ResNet
    safetensors. A model from a repository is `versioned`, and its config.pbtxt may have `ignored_fields`.

    `labels` are a list, which must have one for each class. `numbered_labels`, and the `output_labels` of
    each output, may leave classes out. `image_problem` says why its images cannot be preprocessed.
    """

    name: str
    path: Path
    settings: ModelSettings
    image: ImageSettings
    labels: Mapping[int, str]
    version: str = "1"
    versioned: bool = False
    ignored_fields: tuple[str, ...] = ()
    numbered_labels: Mapping[int, str] = field(default_factory=dict)
    output_labels: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    interface: InterfaceConfig = field(default_factory=InterfaceConfig)
    fingerprints: tuple[Fingerprint, ...] = ()
    metadata: EmbeddedMetadata = field(default_factory=EmbeddedMetadata)
    image_problem: str = ""

    @property
    def title(self) -> str:
        """Its name in messages, with the version if it is from a repository."""
        return f"{self.name}/{self.version}" if self.versioned else self.name

    def labels_of(self, outputs: Sequence[str]) -> dict[str, Mapping[int, str]]:
        """The labels of each of the model's outputs. A lone output takes a label file under any name."""
        common = self.labels or self.numbered_labels
        if len(outputs) == 1:
            common = next(iter(self.output_labels.values()), common)
        return {name: self.output_labels.get(name, common) for name in outputs}

    def fingerprinted(self) -> "ModelSource":
        """This source, bound to what its files hold now."""
        return replace(self, fingerprints=take_fingerprints(self.path))

    def read(self) -> onnx.ModelProto:
        """Reads the model. Raises ModelError if it is fingerprinted and its files have changed."""
        if self.path.is_dir():
            model = build_resnet(self.path, self.image.size or _RESNET_SIZE)
        else:
            model = read_model(self.path)
        require_unchanged(self.fingerprints)
        remove_defaults(model, self.interface.defaults)
        return model


def resolve_models(
    arguments: Sequence[str],
    settings: Settings,
    unsupported: dict[str, str] | None = None,
    on_demand: bool = False,
) -> list[ModelSource]:
    """Resolves the MODEL arguments. With none, it takes the config file's models, or else the default one.

    A model whose config.pbtxt asks for what convserve lacks is left out, unless that leaves nothing to serve.
    The reason goes into `unsupported`. Of repositories that load `on_demand`, it takes only the models that
    --load-model names.
    """
    unsupported = {} if unsupported is None else unsupported
    configured = {name: model.source for name, model in settings.models.items() if model.source}
    folders = model_folders(repositories := repositories_among(arguments))
    others = [text for text in arguments if _absolute(text) not in repositories]
    named = [(text, configured[text]) if text in configured else _split(text) for text in others]
    if not arguments:
        named = list(configured.items()) or [_split(DEFAULT_MODEL)]
    _check_names([*(name for name, _ in named), *folders], settings)
    if settings.load_model or not on_demand:
        named += [(name, str(folder)) for name, folder in _to_load(folders, settings, unsupported).items()]
    may_be_empty = settings.model_control or on_demand
    if not named and not may_be_empty:
        raise UserError(f"{arguments[0]} has no model; put one at NAME/1/model.onnx in it")
    sources, reasons = [], []
    for name, where in named:
        try:
            sources += _resolve(name, where, settings)
        except UnsupportedConfigError as error:
            unsupported[name] = str(error)
            reasons.append(f"{name} cannot be served: {error}")
    if not sources and not may_be_empty:
        raise ModelError(reasons[0])
    for reason in reasons:
        log.warning("%s.", reason)
    return sources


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
        path = _local(where)[0]
        source = _with_side_files(name, path, own, (folder / version, folder), config.interface)
        interface, ignored = config.interface, config.ignored
        if optional := {x.name for x in interface.inputs if x.optional}:
            interface = replace(interface, defaults=read_defaults(source.read(), optional))
            ignored += ("input.optional",) * (optional != interface.defaults.keys())
        sources.append(
            replace(source, version=version, versioned=True, ignored_fields=ignored, interface=interface)
        )
    if all_ignored := dict.fromkeys(each for source in sources for each in source.ignored_fields):
        log.info("%s: these fields of %s are ignored: %s.", name, FILE_NAME, ", ".join(all_ignored))
    if parameters := ", ".join(config.interface.parameters):
        log.info("%s: these parameters are given to clients, and change nothing else: %s.", name, parameters)
    return sources


def _with_side_files(
    name: str, path: Path, own: ModelSettings, folders: Sequence[Path], interface: InterfaceConfig
) -> ModelSource:
    """A source with the labels and image settings that the folders or the file have. Label files that the
    `interface` names are in the last folder."""
    metadata = read_metadata(path, folders)
    source = ModelSource(name, path, own, own.image, {}, metadata=metadata)
    image = read_image_settings(path, folders, metadata, own.image)
    source = replace(source, image_problem=image) if isinstance(image, str) else replace(source, image=image)
    files = {y.name: folders[-1] / y.label_filename for y in interface.outputs if y.label_filename}
    if files and own.labels is None:
        return replace(
            source, output_labels={output: read_label_file(file) for output, file in files.items()}
        )
    if (labels := read_labels(folders, own.labels)) or own.labels is not None:
        return replace(source, labels=labels)
    embedded = metadata.yolo.names if metadata.yolo else {}
    return replace(source, numbered_labels=read_numbered_labels(folders) or embedded)


def _check_names(names: Sequence[str], settings: Settings) -> None:
    for name in names:
        if not name or "/" in name:
            raise UserError(f"{name!r} cannot be a model's name, since it is part of a URL; give NAME=MODEL")
        if names.count(name) > 1:
            raise UserError(f"two models are named {name!r}; tell them apart with NAME=MODEL")
    for name, model in settings.models.items():
        if not model.source and name not in names:
            log.warning("The config file has settings for %r, but the models are %s.", name, ", ".join(names))


def _to_load(folders: Mapping[str, Path], settings: Settings, unsupported: dict[str, str]) -> dict[str, Path]:
    """Picks the folders that --load-model names, or else all but those for Triton's other backends, which go
    into `unsupported`."""
    for name in settings.load_model:
        if name not in folders:
            raise UserError(f"--load-model names {name!r}, but the repositories have {list(folders)}")
    wanted = {name: folders[name] for name in settings.load_model or folders}
    for name, folder in () if settings.load_model else folders.items():
        if backend := read_triton_config(folder).other_backend:
            log.warning("Leaving out %s, which is for Triton's %s.", name, backend)
            unsupported[name] = f"it is for Triton's {backend}, and convserve runs ONNX"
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
        return [_from_hub(name, HubReference.parse(where), settings)]
    if is_model_folder(local := _absolute(where)) and not any(local.glob("*.onnx")):
        return resolve_versions(name, local, settings)
    if folders := model_folders([local] if is_repository(local) else []):
        if name not in folders:
            raise UserError(f"{where} is a repository with no {name!r}; name one of {list(folders)}, or none")
        return resolve_versions(name, folders[name], settings)
    path, folder = _local(local)
    return [_with_side_files(name, path, settings.for_model(name), [folder], InterfaceConfig())]


def _from_hub(name: str, reference: HubReference, settings: Settings) -> ModelSource:
    path, folders = download(reference)
    source = _with_side_files(name, path, settings.for_model(name), folders, InterfaceConfig())
    if path.is_dir() and not _is_resnet_folder(path):
        return replace(source, path=exported(reference, path, source.image, settings.cache_dir))
    return source


def _is_resnet_folder(path: Path) -> bool:
    return (path / WEIGHTS_FILE).exists() and is_resnet(read_json_object(path / "config.json"))


def _local(path: Path) -> tuple[Path, Path]:
    """Finds the model at a local path, and the folder of its side files."""
    if not path.exists():
        raise ModelError(f"there is no {path}; give an ONNX file, a folder, or hf:OWNER/REPO")
    if not path.is_dir():
        return path, path.parent
    if _is_resnet_folder(path):
        return path, path
    files = sorted(path.glob("*.onnx"))
    if len(files) != 1:
        raise ModelError(
            f"{path} must hold one ONNX file, or a ResNet's config.json and {WEIGHTS_FILE}; "
            f"it has {len(files)} ONNX files"
        )
    return files[0], path
