"""What a model's files say about its task: the ONNX file's metadata, and the config.json beside it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpu.errors import ModelError, UserError
from gpu.graph.onnx_file import read_structure
from service.config.text_files import read_json_object
from service.models.ultralytics import YoloMetadata, read_yolo_metadata


@dataclass(frozen=True)
class EmbeddedMetadata:
    """A model's `architecture` and `problem_type` in transformers' words, its exporter's `yolo` metadata, and
    PaddleOCR's `alphabet`. A timm model that `is_headless` has no classifier. `problem` says why the file's
    metadata cannot be used."""

    architecture: str = ""
    problem_type: str = ""
    is_headless: bool = False
    yolo: YoloMetadata | None = None
    alphabet: tuple[str, ...] = ()
    problem: str = ""


def read_metadata(model: Path, folders: Sequence[Path]) -> EmbeddedMetadata:
    """Reads a model's metadata and the first config.json of the folders. It leaves the error of a model that
    cannot be read to the load."""
    config = next(filter(None, (read_json_object(folder / "config.json") for folder in folders)), {})
    properties: Mapping[str, str] = {}
    output_rank = 0
    with suppress(ModelError):
        structure = read_structure(model)
        properties = {each.key: each.value for each in structure.metadata_props}
        output_rank = len(structure.graph.output[0].type.tensor_type.shape.dim)
    try:
        yolo, problem = read_yolo_metadata(properties), ""
    except UserError as error:
        yolo, problem = None, str(error)
    if yolo and not yolo.task and output_rank == 2:
        yolo, problem = None, "the crop of YOLOv5's classifiers is not supported"
    architectures, alphabet = config.get("architectures"), properties.get("character", "")
    return EmbeddedMetadata(
        str(architectures[0]) if isinstance(architectures, list) and architectures else "",
        str(config.get("problem_type") or ""),
        "pretrained_cfg" in config and config.get("num_classes") == 0,
        yolo,
        tuple(line.removesuffix("\r") for line in alphabet.removesuffix("\n").split("\n"))
        if alphabet
        else (),
        problem,
    )
