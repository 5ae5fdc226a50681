"""What convserve takes from Triton's config.pbtxt, and which of its fields it ignores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from gpu.errors import ModelError
from service.config.settings import MAX_BATCH_SIZE
from service.config.text_files import read_text

FILE_NAME = "config.pbtxt"
_USED = {
    "name", "platform", "backend", "max_batch_size", "version_policy", "default_model_filename",
    "dynamic_batching.max_queue_delay_microseconds", "output.name", "output.label_filename",
}  # fmt: skip
_PARTLY_USED = {name.partition(".")[0] for name in _USED if "." in name}


@dataclass(frozen=True)
class TritonConfig:
    """The parts of a config.pbtxt that convserve uses. `settings` has them under convserve's own names. With
    no `specific` versions, the `latest` are served, or all if that is None."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    model_file: str = "model.onnx"
    latest: int | None = 1
    specific: tuple[int, ...] = ()
    other_backend: str = ""
    ignored: tuple[str, ...] = ()

    def versions(self, present: Sequence[int]) -> Sequence[int]:
        """Picks the versions to serve, by the version policy."""
        return sorted(set(self.specific)) or sorted(present)[-(self.latest or 0) :]


def read_triton_config(folder: Path) -> TritonConfig:
    """Reads a model folder's config.pbtxt, or returns the defaults if it has none."""
    if not (path := folder / FILE_NAME).exists():
        return TritonConfig()
    from tritonclient.grpc.model_config_pb2 import ModelConfig  # it imports gRPC, which is slow

    try:
        config = text_format.Parse(read_text(path), ModelConfig())
    except text_format.ParseError as error:
        raise ModelError(f"{path} is not a model configuration: {' '.join(str(error).split())}") from error
    if config.name not in ("", folder.name):
        raise ModelError(f"{path} has the name {config.name!r}; it must be its folder's, {folder.name!r}")
    policy, kinds = config.version_policy, (config.platform, config.backend)
    if policy.HasField("specific") and not policy.specific.versions:
        raise ModelError(f"{path} has a version_policy that names no version")
    return TritonConfig(
        _settings(config, path),
        _file_name(config.default_model_filename or "model.onnx", path),
        None if policy.HasField("all") else policy.latest.num_versions or 1,
        tuple(policy.specific.versions),
        next((kind for kind in kinds if kind not in ("", "onnxruntime", "onnxruntime_onnx")), ""),
        _ignored(config),
    )


def _settings(config: Any, path: Path) -> dict[str, Any]:
    if not 0 <= config.max_batch_size <= MAX_BATCH_SIZE:
        raise ModelError(f"{path} has max_batch_size {config.max_batch_size}; give 0 to {MAX_BATCH_SIZE}")
    labels = next((output.label_filename for output in config.output if output.label_filename), None)
    found = {
        "max_batch_size": config.max_batch_size,
        "max_batch_delay": config.dynamic_batching.max_queue_delay_microseconds / 1e6,
        "labels": labels and path.parent / _file_name(labels, path),
    }
    # In this format, 0 cannot be told from a field that is left out.
    return {name: value for name, value in found.items() if value}


def _file_name(name: str, path: Path) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise ModelError(f"{path} names {name!r}, which is outside the model's folder")
    return name


def _ignored(config: Any) -> tuple[str, ...]:
    """Names the fields that are set and that convserve does not use."""
    names = []
    for descriptor, value in config.ListFields():
        if descriptor.name in _PARTLY_USED:
            messages = value if isinstance(value, Sequence) else [value]
            names += [
                f"{descriptor.name}.{inner.name}" for each in messages for inner, _ in each.ListFields()
            ]
        else:
            names.append(descriptor.name)
    return tuple(name for name in dict.fromkeys(names) if name not in _USED)
