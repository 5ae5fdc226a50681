"""Fingerprints of a model's files, by which a later read knows that it has the same model."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpu.errors import ModelError
from gpu.graph.onnx_file import external_files, read_structure
from service.models.resnet import WEIGHTS_FILE

_BLOCK_BYTES = 1 << 20
# The key of an external tensor's file. A model without these bytes has none, and need not be parsed.
_EXTERNAL = b"\x08location"


class Fingerprint(NamedTuple):
    """A file's digest. While its `status` is the same, it need not be hashed again."""

    path: Path
    status: tuple[int, ...]
    digest: bytes


def take_fingerprints(model: Path) -> tuple[Fingerprint, ...]:
    """Fingerprints an ONNX file and its external data, or a ResNet's folder. It stops at a file that cannot
    be read, and leaves that error to the load."""
    found = []
    with suppress(OSError, ModelError):
        fingerprint, may_have_more = _scan(model / WEIGHTS_FILE if model.is_dir() else model)
        found.append(fingerprint)
        if model.is_dir():
            found.append(_scan(model / "config.json")[0])
        elif may_have_more:
            found += (_scan(model.parent / name)[0] for name in external_files(read_structure(model)))
    return tuple(found)


def require_unchanged(fingerprints: Iterable[Fingerprint]) -> None:
    """Raises ModelError if a file no longer has the content that it had."""
    for path, status, digest in fingerprints:
        with suppress(OSError):
            if _status(path) == status or _scan(path)[0].digest == digest:
                continue
        raise ModelError(
            f"{path} has changed since it was loaded; load the model again, or restart the server"
        )


def _status(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _scan(path: Path) -> tuple[Fingerprint, bool]:
    """A file's fingerprint, and whether it may name external data."""
    status, digest, tail, has_key = _status(path), hashlib.sha256(), b"", False
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            has_key = has_key or _EXTERNAL in tail + block
            tail = block[-len(_EXTERNAL) :]
    return Fingerprint(path, status, digest.digest()), has_key
