"""A folder of real inputs for a model: images, which are prepared as requests are, and NumPy files."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpu.errors import InputError, ModelError
from gpu.graph.onnx_file import Signature
from gpu.graph.probe import Tensors
from gpu.progress import Progress
from service.config.image import ImageSettings
from service.models import samples
from service.protocol.errors import RequestError
from service.tasks import preprocess

log = logging.getLogger(__name__)


class NoInputsError(ModelError):
    """A folder is missing, or has nothing that the model takes."""


@dataclass(frozen=True)
class Dataset:
    """The inputs in a folder, at any depth. `flag` names the setting that gave it."""

    folder: Path
    flag: str
    signature: Signature
    image: ImageSettings

    @cached_property
    def files(self) -> list[Path]:
        """The images and the NumPy files, in an order that mixes the subfolders and is the same anywhere."""
        from service.tasks.image_files import is_image, list_files  # the decoders are slow to import

        if not self.folder.is_dir():
            raise NoInputsError(f"{self.flag} {self.folder} is not a folder")
        found = [path for path in list_files(self.folder) if samples.is_tensor_file(path) or is_image(path)]
        return sorted(found, key=lambda path: hashlib.sha256(bytes(path.relative_to(self.folder))).digest())

    def digest(self, limit: int) -> str:
        """A digest of the first files' contents, and of how images are prepared."""
        total = hashlib.sha256(self.image.model_dump_json(exclude_defaults=True).encode())
        for path in filter(Path.is_file, self.files[:limit]):
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()[:24]

    def inputs(self, title: str, progress: Progress, limit: int | None = None) -> Iterator[Tensors]:
        """The model's inputs, one row at a time where it allows. A file that cannot be used is reported and
        skipped. Raises NoInputsError if none can."""
        files, count, cause = self.files[:limit], 0, "it has no image, .npy or .npz file"
        for done, path in enumerate(files):
            progress(title, done, len(files))
            try:
                rows = self._read(path)
            except (OSError, InputError, ModelError, RequestError) as error:
                cause = f"{path.name}: {error.strerror if isinstance(error, OSError) else error}"
                log.warning("Skipping %s", cause)
                continue
            yield from (rows := rows[: limit and limit - count])
            if (count := count + len(rows)) == limit:
                break
        progress(title, len(files), len(files))
        if not count:
            raise NoInputsError(f"{self.flag} {self.folder} has nothing that the model takes; {cause}")

    def _read(self, path: Path) -> list[Tensors]:
        if samples.is_tensor_file(path):
            return samples.read_rows(path, self.signature)
        from service.tasks.images import decode

        return [
            preprocess.to_inputs(
                decode(path.read_bytes()), preprocess.image_input(self.signature), self.image
            )
        ]
