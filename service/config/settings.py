"""Every setting, defined once. Flags win over variables, and variables over the config file."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
)

from gpu.errors import UserError
from service.config.image import ImageLimits, ImageSettings
from service.config.text_files import read_text
from service.config.units import parse_duration, parse_shapes, parse_size

CONFIG_VERSION = 1
MAX_BATCH_SIZE = 4096
ENVIRONMENT_PREFIX = "CONVSERVE_"
# Each task is the module of that name in service/tasks/answers.
TaskName = Literal["auto", "classify", "detect", "segment", "image", "embed", "text"]
# Kubernetes gives every pod variables such as CONVSERVE_PORT=tcp://10.0.0.1:8000 for a Service of this name.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


def _devices(text: str) -> str:
    text = re.sub(r"\s*,\s*(cuda:)?", ",", text)
    if not re.fullmatch(r"auto|cpu(,cpu){0,63}|cuda(:[0-9]{1,4}(,[0-9]{1,4}){0,63})?", text):
        raise ValueError("give auto, cpu, cuda, one GPU such as cuda:1, or several such as cuda:0,1")
    return text


def _names(value: object) -> object:
    """Splits comma-separated text, or a list of such texts, into names."""
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        return value
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def _switch(value: object) -> object:
    """Turns a boolean into "on" or "off", since YAML reads those bare words as booleans."""
    return ("on" if value else "off") if isinstance(value, bool) else value


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "convserve"  # noqa: PTH111


Size = Annotated[int, BeforeValidator(parse_size)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
Duration = Annotated[float, BeforeValidator(parse_duration)]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)


class RunSettings(_Strict):
    """The settings that each model can override."""

    precision: Literal["auto", "fp32", "tf32", "fp16", "bf16", "int8"] = Field(
        "auto",
        description="Arithmetic on a GPU. auto is int8 for a quantised file, fp16 for FP16, else tf32.",
    )
    calibration: Folder | None = Field(
        None, description="A folder of real images, .npy or .npz files, from which int8 takes its ranges."
    )
    calibration_method: Literal["minmax", "percentile", "entropy"] | None = Field(
        None,
        description="minmax, percentile or entropy. By default, that of the stored ranges, or percentile.",
    )
    task: TaskName = Field(
        "auto", description="What the predict route answers. auto finds it from the model's files."
    )
    max_batch_size: int = Field(
        32,
        ge=1,
        le=MAX_BATCH_SIZE,
        description="Maximum rows in a batch. The buckets are the powers of two below it, and itself.",
    )
    max_batch_delay: Duration = Field(
        "0ms",  # type: ignore[assignment]
        description="How long a request may wait for others to join it.",
    )
    shape: Annotated[tuple[tuple[tuple[int, ...], ...], ...], BeforeValidator(parse_shapes)] = Field(
        (), description="An input shape to plan at load, such as 3x48x320. Repeat it for more."
    )
    max_shapes: int = Field(
        64, ge=1, description="Maximum shapes planned after load that a model keeps cached."
    )
    sample_input: Folder | None = Field(
        None, description="An image, .npy or .npz file for the check at load, in place of noise."
    )
    tolerance: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="Relative error that the check at load allows, in place of the precision's.",
    )


class ModelSettings(RunSettings):
    """One model's settings: its table in the config file, over the server's values."""

    source: str | None = None
    labels: Path | list[str] | None = None
    image: ImageSettings = ImageSettings()
    l2_priority: int = 0
    layer_precisions: dict[str, Literal["fp32", "tf32", "fp16", "bf16", "int8"]] = {}


class Settings(RunSettings):
    """The server's settings. Each field but `models` is a flag, a variable and a config key."""

    host: str = Field("127.0.0.1", min_length=1, description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="HTTP port. 0 takes a free one.")
    grpc_port: int | None = Field(None, ge=0, le=65535, description="Also serve gRPC, on this port.")
    workers: int | None = Field(
        None, ge=1, le=256, description="Processes that read requests. By default, from the cores."
    )
    device: Annotated[str, AfterValidator(_devices)] = Field(
        "auto",
        description="auto, cpu, cuda, cuda:1, or cuda:0,1 for an engine on each. Only auto falls back.",
    )
    jpeg_decoder: Literal["auto", "gpu", "cpu"] = Field(
        "auto", description="auto is the GPU, if it has JPEG engines and there is no --memory-limit."
    )
    planner: Literal["heuristic", "tuned"] = Field(
        "heuristic", description="heuristic chooses kernels by rules, with no timing; tuned measures them."
    )
    tune_budget: Duration = Field(
        "10min",  # type: ignore[assignment]
        description="How long tuning may take. Layers that it does not reach keep the heuristic's kernel.",
    )
    deny: Annotated[tuple[str, ...], BeforeValidator(_names)] = Field(
        (), description="An algorithm never to use; * stands for any text. Repeat it, or use commas."
    )
    plan_store: Folder | None = Field(
        None, description="Where measurements are kept, in place of plans/ in the cache."
    )
    frozen_plans: bool = Field(False, description="Refuse to start rather than measure anything.")
    l2_pinning: Annotated[Literal["auto", "on", "off"], BeforeValidator(_switch)] = Field(
        "auto", description="Pin weights in a Hopper GPU's L2 cache. auto measures whether it pays."
    )
    l2_budget: Size | None = Field(
        None, description="L2 to set aside, in place of the weights' size or a search."
    )
    workspace_limit: Size = Field(
        "1GiB",  # type: ignore[assignment]
        description="Maximum workspace that one kernel may ask for.",
    )
    memory_limit: Size | None = Field(
        None,
        gt=0,
        description="Maximum GPU memory for all models. Workspace and batch sizes shrink to fit it.",
    )
    page_weights: bool = Field(
        False, description="Under --memory-limit, move the weights of models not used lately to the host."
    )
    host_weight_limit: Size = Field(
        "16GiB",  # type: ignore[assignment]
        gt=0,
        description="Maximum page-locked host memory for the paged weights of one GPU's models.",
    )
    streams: int = Field(
        1, ge=1, le=16, description="Execution contexts on each GPU, which run batches side by side."
    )
    idle_shape_timeout: Duration = Field(
        "30s",  # type: ignore[assignment]
        ge=1,
        description="How long a large shape that came after load keeps its GPU memory with no request.",
    )
    model_control: bool = Field(
        False, description="Offer Triton's routes to load and unload a repository's models."
    )
    load_model: Annotated[tuple[str, ...], BeforeValidator(_names)] = Field(
        (), description="A repository's model to load at start-up, in place of all. Repeat it, or use commas."
    )
    load_on_demand: bool = Field(False, description="Load a repository's model at its first request.")
    idle_unload: Duration | None = Field(
        None,
        ge=1,
        description="Unload a model that loaded on demand, once it has had no request for this long.",
    )
    max_queue: int = Field(256, ge=1, description="Maximum unanswered requests for one model; more get 503.")
    max_body_size: Size = Field(
        "64MiB",  # type: ignore[assignment]
        gt=0,
        description="Largest request body, also once decompressed. It sizes the memory for requests.",
    )
    max_output_size: Size = Field(
        "512MiB",  # type: ignore[assignment]
        gt=0,
        description="Largest outputs of one request, as tensors or JSON. It sizes the memory for responses.",
    )
    max_request_rows: int = Field(
        1 << 20, ge=1, description="Maximum rows in one request, which is split into batches."
    )
    max_classes: int = Field(
        500_000, ge=1, description="Maximum classes that one response lists, over all of its rows."
    )
    max_request_images: int = Field(256, ge=1, description="Maximum images in one request.")
    max_image_pixels: int = Field(ImageLimits.pixels, ge=1, description="Maximum pixels in an image file.")
    max_resized_pixels: int = Field(
        ImageLimits.resized_pixels,
        ge=1,
        description="Maximum pixels of a model's input, where its size follows the image's.",
    )
    max_image_side: int = Field(
        ImageLimits.side, ge=1, description="Maximum width and height of an image, before and after resizing."
    )
    image_memory: Size = Field(
        "1GiB",  # type: ignore[assignment]
        gt=0,
        description="Memory that each worker may use to decode large images. More of them wait.",
    )
    client_timeout: Duration = Field(
        "30s",  # type: ignore[assignment]
        gt=0,
        description="How long a client may take to send a request, or to read its answer.",
    )
    stall_timeout: Duration = Field(
        "30s",  # type: ignore[assignment]
        ge=1,
        description="How long a batch or a process may make no progress before the process is replaced.",
    )
    max_restarts: int = Field(5, ge=0, description="Restarts of an engine in a row before liveness fails.")
    drain_timeout: Duration = Field(
        "25s",  # type: ignore[assignment]
        description="How long the requests in flight get to finish after SIGTERM.",
    )
    api_key_file: Folder | None = Field(
        None, description="A file of bearer keys, one a line. All but health and metrics then need one."
    )
    tls_cert: Folder | None = Field(None, description="A PEM certificate chain. HTTP and gRPC then use TLS.")
    tls_key: Folder | None = Field(None, description="Its PEM private key, unless that is in the same file.")
    client_shared_memory: bool = Field(
        False, description="Let clients register regions of /dev/shm, as Triton's do."
    )
    triton_metrics: bool = Field(False, description="Also export Triton's nv_inference_* and nv_gpu_* names.")
    log_format: Literal["text", "json"] = Field("text", description="json is one object a line.")
    access_log: bool = Field(False, description="Log every request, with its id.")
    cache_dir: Folder = Field(
        default_factory=_default_cache_dir,
        description="For kernels, plans, probes and exports. By default, under $XDG_CACHE_HOME or ~/.cache.",
    )
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    _outside_file: frozenset[str] = PrivateAttr(frozenset())

    @property
    def devices(self) -> list[str]:
        """The device of each engine."""
        kind, _, numbers = self.device.partition(":")
        return [f"{kind}:{int(number)}" for number in numbers.split(",")] if numbers else kind.split(",")

    @property
    def gpu_indices(self) -> tuple[int, ...]:
        """The index of each engine's GPU, should it use one."""
        return tuple(int(device.partition(":")[2] or 0) for device in self.devices)

    @property
    def plan_folder(self) -> Path:
        return self.plan_store or self.cache_dir / "plans"

    @property
    def image_limits(self) -> ImageLimits:
        return ImageLimits(self.max_image_pixels, self.max_resized_pixels, self.max_image_side)

    def for_model(self, name: str, published: Mapping[str, Any] | None = None) -> ModelSettings:
        """Resolves one model's settings. Those `published` beside the model, in config.pbtxt, yield to its
        own table, to variables and to flags."""
        own = self.models.get(name, ModelSettings())
        inherited = {key: getattr(self, key) for key in RunSettings.model_fields}
        inherited |= {key: value for key, value in (published or {}).items() if key not in self._outside_file}
        return own.model_copy(update={k: v for k, v in inherited.items() if k not in own.model_fields_set})


FLAGS = tuple(name for name in Settings.model_fields if name != "models")


def flag_of(name: str) -> str:
    """The flag that sets a setting."""
    return "--" + name.replace("_", "-")


def load_settings(
    flags: Mapping[str, object], environment: Mapping[str, str], config: Path | None
) -> Settings:
    """Merges the flags, the variables and the config file. A flag that was not given is None."""
    if config is None and (named := environment.get(f"{ENVIRONMENT_PREFIX}CONFIG")):
        config = Path(named)
    values = _read_config(config) if config else {}
    origins: dict[str, str] = {}
    for name in FLAGS:
        variable = ENVIRONMENT_PREFIX + name.upper()
        if flags.get(name) is not None:
            values[name], origins[name] = flags[name], flag_of(name)
        elif environment.get(variable) and not _SERVICE_LINK.match(environment[variable]):
            values[name], origins[name] = environment[variable].strip(), variable
    for model in values.get("models", {}).values():
        for name in origins.keys() & RunSettings.model_fields.keys():
            model.pop(name, None)
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise UserError(_explain(error, origins, config)) from None
    if settings.page_weights and not settings.memory_limit:
        raise UserError("--page-weights evicts weights to stay within --memory-limit; give that too")
    if "host_weight_limit" in values and not settings.page_weights:
        raise UserError("--host-weight-limit is the limit of --page-weights; give that too")
    settings._outside_file = frozenset(origins)
    return settings


def _read_config(path: Path) -> dict[str, Any]:
    """Reads the config file. Paths in it are relative to the file."""
    try:
        values = _underscored(tomllib.loads(read_text(path)), path)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from error
    if str(version := values.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise UserError(f"{path} has version {version!r}, and this release reads version {CONFIG_VERSION}")

    def anchor(table: dict[str, Any], key: str) -> None:
        if isinstance(table.get(key), str) and not table[key].startswith("hf:"):
            table[key] = str(path.parent / Path(table[key]).expanduser())

    models = values.get("models", {})
    if not isinstance(models, dict) or not all(isinstance(model, dict) for model in models.values()):
        raise UserError(f"{path}: give each model a table of its own, such as [models.resnet]")
    for key in (
        "cache_dir",
        "plan_store",
        "sample_input",
        "calibration",
        "api_key_file",
        "tls_cert",
        "tls_key",
    ):
        anchor(values, key)
    for name in models:
        models[name] = model = _underscored(models[name], path)
        anchor(model, "source")
        anchor(model, "labels")
        anchor(model, "sample_input")
        anchor(model, "calibration")
        if isinstance(model.get("image"), dict):
            model["image"] = _underscored(model["image"], path)
    return values


def _underscored(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Replaces hyphens in a table's keys, so that a key may be spelled like its flag."""
    renamed = {key.replace("-", "_"): value for key, value in table.items()}
    if len(renamed) < len(table):
        twice = next(key for key in table if "-" in key and key.replace("-", "_") in table)
        raise UserError(f"{path} sets {twice} twice, with hyphens and with underscores")
    return renamed


def _explain(error: ValidationError, origins: Mapping[str, str], config: Path | None) -> str:
    """Words the first validation error, naming the flag, variable or key that caused it."""
    problem = error.errors()[0]
    keys = [str(key) for key in problem["loc"] if re.fullmatch(r"[^\[\]]+", str(key))]
    where = origins.get(keys[0]) or f"{'.'.join(keys)} in {config}"
    if problem["type"] == "extra_forbidden":
        table = Settings if len(keys) == 1 else ModelSettings if len(keys) == 3 else ImageSettings
        close = difflib.get_close_matches(keys[-1].lower(), table.model_fields, 1)
        return f"{where} is not a setting" + (f"; did you mean {close[0]}?" if close else "")
    return f"{where} cannot be {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}"
