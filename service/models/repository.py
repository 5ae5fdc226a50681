"""Folders laid out as for Triton: REPOSITORY/NAME/VERSION/model.onnx, with an optional NAME/config.pbtxt."""

import re
from collections.abc import Iterable
from pathlib import Path

from gpu.errors import ModelError, UserError
from service.models.resnet import WEIGHTS_FILE
from service.models.triton_config import FILE_NAME, TritonConfig, UnsupportedConfigError


def versions_in(folder: Path) -> list[int]:
    """Lists a model's versions: as in Triton, the folders named by a number with no zero in front of it."""
    return sorted(
        int(path.name) for path in _folders(folder) if re.fullmatch(r"0|[1-9][0-9]{0,17}", path.name)
    )


def is_model_folder(path: Path) -> bool:
    """Whether a folder is one model of a repository: it has a config.pbtxt, or a version with a model."""
    return (path / FILE_NAME).exists() or any(
        (path / str(version) / name).exists()
        for version in versions_in(path)
        for name in ("model.onnx", WEIGHTS_FILE)
    )


def is_repository(path: Path) -> bool:
    """Whether a folder is a model repository. An empty one is, since its models may come later."""
    if (
        not path.is_dir()
        or is_model_folder(path)
        or (path / WEIGHTS_FILE).exists()
        or any(path.glob("*.onnx"))
    ):
        return False
    return any(map(is_model_folder, _folders(path))) or not _entries(path)


def model_folders(repositories: Iterable[Path]) -> dict[str, Path]:
    """Lists the repositories' model folders by name, as they are on disk now."""
    found: dict[str, Path] = {}
    for folder in (folder for repository in repositories for folder in _folders(repository)):
        if is_model_folder(folder) and found.setdefault(folder.name, folder) != folder:
            raise UserError(f"two models are named {folder.name!r}: {found[folder.name]} and {folder}")
    return found


def served_versions(folder: Path, config: TritonConfig) -> dict[str, Path]:
    """Maps each version to serve to its ONNX file, or else to its folder of ResNet safetensors."""
    if config.other_backend:
        raise ModelError(f"{folder.name} is for Triton's {config.other_backend}, and convserve runs ONNX")
    if config.unsupported:
        raise UnsupportedConfigError(f"its {FILE_NAME} has {'; '.join(config.unsupported)}")
    found = {}
    for version in config.versions(versions_in(folder)):
        path = folder / str(version) / config.model_file
        # A model with external data may be a folder of that name.
        path = path / "model.onnx" if path.is_dir() else path
        if not path.exists() and not (path.parent / WEIGHTS_FILE).exists():
            raise ModelError(f"there is no {path}")
        found[str(version)] = path if path.exists() else path.parent
    if not found:
        raise ModelError(f"{folder} has no version; put the model at {folder / '1' / config.model_file}")
    return found


def _folders(path: Path) -> list[Path]:
    return [entry for entry in _entries(path) if entry.is_dir()]


def _entries(path: Path) -> list[Path]:
    """Lists a folder, without lost+found and hidden entries such as those of a Kubernetes volume."""
    try:
        names = sorted(entry.name for entry in path.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    return [path / name for name in names if not name.startswith(".") and name != "lost+found"]
