"""Reads Triton's config.pbtxt. Each field is honoured, or ignored and listed, or keeps the model from being
served."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from gpu.errors import ModelError
from service.config.settings import MAX_BATCH_SIZE
from service.config.text_files import read_text
from service.config.units import MAX_SECONDS
from service.protocol.interface import InterfaceConfig, TensorConfig

FILE_NAME = "config.pbtxt"
HONOURED = (
    "name", "platform", "backend", "max_batch_size", "version_policy", "default_model_filename", "parameters",
    "input.name", "input.data_type", "input.format", "input.dims", "input.reshape", "input.optional",
    "output.name", "output.data_type", "output.dims", "output.reshape", "output.label_filename",
    "dynamic_batching.max_queue_delay_microseconds",
)  # fmt: skip
# The fields without which a model would answer wrongly, and what convserve lacks for each.
UNSUPPORTED = {
    "sequence_batching": "keeps no state between requests",
    "ensemble_scheduling": "runs no ensembles",
    "batch_input": "makes no inputs of its own",
    "batch_output": "splits outputs only by rows",
    "input.allow_ragged_batch": "joins no ragged inputs",
    "input.is_shape_tensor": "has no shape tensors",
    "output.is_shape_tensor": "has no shape tensors",
    "input.is_non_linear_format_io": "takes only row-major tensors",
    "output.is_non_linear_format_io": "gives only row-major tensors",
    "model_transaction_policy.decoupled": "gives one response to each request",
    "model_repository_agents.agents": "runs no agents to check or change a model's files",
}
# These are judged by the fields inside them.
GROUPS = {"optimization", *(name.partition(".")[0] for name in (*HONOURED, *UNSUPPORTED) if "." in name)}
_PRECISIONS = {"FP16": "fp16", "BF16": "bf16"}
# The parsed message cannot tell a 0 from a field that is left out.
_MAX_BATCH_SIZE = re.compile(r"^[^#\n]*\bmax_batch_size\b", re.MULTILINE)


class UnsupportedConfigError(ModelError):
    """A valid config.pbtxt asks for something that convserve does not do."""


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
    unsupported: tuple[str, ...] = ()
    interface: InterfaceConfig = field(default_factory=InterfaceConfig)

    def versions(self, present: Sequence[int]) -> Sequence[int]:
        """Picks the versions to serve, by the version policy."""
        return sorted(set(self.specific)) or sorted(present)[-(self.latest or 0) :]


def read_triton_config(folder: Path) -> TritonConfig:
    """Reads a model folder's config.pbtxt, or returns the defaults if it has none."""
    if not (path := folder / FILE_NAME).exists():
        return TritonConfig()
    from tritonclient.grpc.model_config_pb2 import ModelConfig  # it imports gRPC, which is slow

    try:
        config = text_format.Parse(text := read_text(path), ModelConfig())
    except (text_format.ParseError, ValueError) as error:
        raise ModelError(f"{path} is not a model configuration: {' '.join(str(error).split())}") from error
    if config.name not in ("", folder.name):
        raise ModelError(f"{path} has the name {config.name!r}; it must be its folder's, {folder.name!r}")
    policy, kinds = config.version_policy, (config.platform, config.backend)
    if policy.HasField("specific") and not policy.specific.versions:
        raise ModelError(f"{path} has a version_policy that names no version")
    names = list(dict.fromkeys(_set_fields(config)))
    return TritonConfig(
        _settings(config, path),
        _file_name(config.default_model_filename or "model.onnx", path),
        None if policy.HasField("all") else policy.latest.num_versions or 1,
        tuple(policy.specific.versions),
        next((kind for kind in kinds if kind not in ("", "onnxruntime", "onnxruntime_onnx")), ""),
        tuple(name for name in names if name not in HONOURED and name not in UNSUPPORTED),
        tuple(f"{name}, but convserve {UNSUPPORTED[name]}" for name in names if name in UNSUPPORTED),
        InterfaceConfig(
            [_tensor(x, format=_enum(x, "format"), optional=x.optional) for x in config.input],
            [_tensor(y, label_filename=_file_name(y.label_filename, path)) for y in config.output],
            config.max_batch_size > 0 if _MAX_BATCH_SIZE.search(text) else None,
            {key: value.string_value for key, value in sorted(config.parameters.items())},
        ),
    )


def _settings(config: Any, path: Path) -> dict[str, Any]:
    if not 0 <= config.max_batch_size <= MAX_BATCH_SIZE:
        raise ModelError(f"{path} has max_batch_size {config.max_batch_size}; give 0 to {MAX_BATCH_SIZE}")
    found = {
        "max_batch_size": config.max_batch_size,
        "max_batch_delay": min(config.dynamic_batching.max_queue_delay_microseconds / 1e6, MAX_SECONDS),
        "precision": next(filter(None, map(_precision, _gpu_accelerators(config))), None),
    }
    return {name: value for name, value in found.items() if value}


def _file_name(name: str, path: Path) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise ModelError(f"{path} names {name!r}, which is outside the model's folder")
    return name


def _tensor(message: Any, **more: Any) -> TensorConfig:
    reshape = tuple(message.reshape.shape) if message.HasField("reshape") else None
    return TensorConfig(message.name, tuple(message.dims), reshape, _enum(message, "data_type"), **more)


def _enum(message: Any, name: str) -> str:
    """The name of a field's value. A number that has none counts as the default."""
    values = message.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number
    return str(values.get(getattr(message, name), values[0]).name)


def _gpu_accelerators(config: Any) -> Sequence[Any]:
    return list(config.optimization.execution_accelerators.gpu_execution_accelerator)


def _precision(accelerator: Any) -> str | None:
    return _PRECISIONS.get(accelerator.parameters.get("precision_mode", "").upper())


def _set_fields(config: Any) -> Iterator[str]:
    """Names the fields that are set, but for a precision_mode that is honoured."""
    for descriptor, value in config.ListFields():
        if descriptor.name not in GROUPS:
            yield descriptor.name
            continue
        for message in value if isinstance(value, Sequence) else [value]:
            names = (inner.name for inner, _ in message.ListFields())
            yield from (f"{descriptor.name}.{name}" for name in names if name != "execution_accelerators")
    accelerators = config.optimization.execution_accelerators
    yield from (f"the accelerator {each.name}" for each in accelerators.cpu_execution_accelerator)
    for each in accelerators.gpu_execution_accelerator:
        keys = [key for key in sorted(each.parameters) if key != "precision_mode" or not _precision(each)]
        yield from (
            [f"{each.name}'s {key}" for key in keys] if each.parameters else [f"the accelerator {each.name}"]
        )
