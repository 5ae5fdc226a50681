"""Finds the image files that a command's arguments name."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from gpu.errors import UserError
from service.tasks.images import FORMATS


class FoundImage(NamedTuple):
    """A file, and its `name` within the folder that was given."""

    path: Path
    name: Path


def find_images(arguments: Sequence[Path], leave_out: Path | None = None) -> list[FoundImage]:
    """Lists each file that is named, and the images at any depth of each folder in the order of their names.
    Hidden entries and the folder to `leave_out` are skipped."""
    found = []
    for argument in arguments:
        if not argument.is_dir():
            found.append(FoundImage(argument, Path(argument.name)))
            continue
        images = filter(is_image, sorted(list_files(argument, leave_out and leave_out.resolve())))
        found += (FoundImage(path, path.relative_to(argument)) for path in images)
    return found


def list_files(folder: Path, leave_out: Path | None = None) -> Iterator[Path]:
    """The files at any depth that are not hidden."""

    def fail(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [
            name for name in folders if name[0] != "." and Path(parent, name).resolve() != leave_out
        ]
        paths = (Path(parent, name) for name in names if name[0] != ".")
        # A link that leads nowhere is listed, so that it is reported.
        yield from (path for path in paths if path.is_file() or not path.exists())


def is_image(path: Path) -> bool:
    """Whether a file has an image's suffix or header."""
    if Image.registered_extensions().get(path.suffix.lower()) in FORMATS:
        return True
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Exception:  # decoders raise nearly anything on other kinds of file
        return False
