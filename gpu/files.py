"""Writing files that other processes may be reading."""

import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file in one step, so readers see the old content or the new, even after a kill."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
