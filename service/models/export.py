"""Exports a hub model that has no ONNX file, once and in a child process, so that PyTorch stays out of this
one."""

import logging
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from gpu.errors import ModelError
from service.config.image import ImageSettings
from service.config.text_files import read_json_object
from service.models.hub import HubReference, download_weights

log = logging.getLogger(__name__)

# Raise it when a change to service/export makes earlier exports wrong.
_EXPORT_VERSION = 1
_INSTALL = 'pip install -c constraints.txt ".[export]"'


def exported(reference: HubReference, snapshot: Path, image: ImageSettings, cache_dir: Path) -> Path:
    """The ONNX file for the model whose side files are in the hub's `snapshot`. Its height and width are the
    settings' size, or else dynamic."""
    size = "x".join(map(str, image.size)) if image.size else "dynamic"
    folder = (
        cache_dir
        / "exports"
        / reference.repo.replace("/", "--")
        / f"{snapshot.name}-{size}-v{_EXPORT_VERSION}"
    )
    if not folder.exists():
        _require_libraries(reference, snapshot)
        download_weights(reference)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.parent / "lock"):
                if not folder.exists():
                    _export(reference, snapshot, size, folder)
        except OSError as error:
            raise ModelError(
                f"cannot write to {folder.parent}: {error.strerror}; give another --cache-dir"
            ) from error
    return folder / "model.onnx"


def _require_libraries(reference: HubReference, snapshot: Path) -> None:
    library = "timm" if "pretrained_cfg" in read_json_object(snapshot / "config.json") else "transformers"
    if not all(map(find_spec, ("torch", "onnxscript", library))):
        raise ModelError(
            f"hf:{reference.repo} has no ONNX file, and exporting it needs the export extra: {_INSTALL}"
        )


def _export(reference: HubReference, snapshot: Path, size: str, folder: Path) -> None:
    """The folder appears whole or not at all. The child is offline, so it can fetch no code."""
    log.info("Exporting hf:%s to %s. This happens once.", reference.repo, folder)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (made := Path(scratch, "made")).mkdir()
        child = subprocess.run(
            [
                sys.executable,
                "-P",
                "-m",
                "service.export",
                str(os.getpid()),
                snapshot,
                size,
                made / "model.onnx",
            ],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if child.returncode:
            reason = child.stderr.strip().rpartition("\n")[2] or f"its process ended with {child.returncode}"
            raise ModelError(
                f"cannot export hf:{reference.repo}: {reason}; export it yourself, and give the file"
            )
        made.rename(folder)
