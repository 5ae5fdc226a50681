"""Builds a PyTorch module from a folder of safetensors, with the libraries' code and never the folder's."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpu.errors import ModelError
from service.config.text_files import read_json_object

# The outputs that a task reads. The first group of which a model gives all is exported.
_OUTPUTS = (
    ("logits", "pred_boxes"), ("logits",), ("reconstruction",), ("predicted_depth",), ("image_embeds",),
    ("class_queries_logits", "masks_queries_logits"), ("pooler_output",), ("last_hidden_state",),
)  # fmt: skip


class ExportedModule(NamedTuple):
    """A module, and how to `run` it on its inputs for its outputs by name. One that `takes_mask` has
    pixel_mask after pixel_values."""

    module: Any
    run: Callable[..., dict[str, Any]]
    channels: int
    takes_mask: bool = False


def load_network(folder: Path) -> ExportedModule:
    config = read_json_object(folder / "config.json")
    return _from_timm(folder, config) if "pretrained_cfg" in config else _from_transformers(folder, config)


def _from_timm(folder: Path, config: dict[str, Any]) -> ExportedModule:
    import timm

    module = timm.create_model(f"local-dir:{folder}", pretrained=True, exportable=True).eval()
    name = "logits" if module.num_classes else "embedding"
    return ExportedModule(module, lambda module, x: {name: module(x)}, module.pretrained_cfg["input_size"][0])


def _from_transformers(folder: Path, config: dict[str, Any]) -> ExportedModule:
    import transformers

    name = str(config["architectures"][0])
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ModelError(f"transformers has no {name}, and convserve never runs a repository's own code")
    model_class: Any = kind
    if model_class.main_input_name != "pixel_values":
        raise ModelError(f"{name} takes more than an image")
    module, report = model_class.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, dtype=torch.float32,
        attn_implementation="eager", output_loading_info=True,
    )  # fmt: skip
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"its weights lack {missing[0]}, which would be random")

    def run(module: Any, *inputs: Any) -> dict[str, Any]:
        outputs = module(*inputs)
        if not (names := next((group for group in _OUTPUTS if set(group) <= outputs.keys()), None)):
            raise ModelError(f"{name} gives {list(outputs)}, none of which a task reads")
        return {each: outputs[each] for each in names}

    # One image fills its input, and so needs no mask, unless it is padded to a fixed size.
    is_padded = bool(read_json_object(folder / "preprocessor_config.json").get("pad_size"))
    takes_mask = is_padded and list(inspect.signature(module.forward).parameters)[1:2] == ["pixel_mask"]
    return ExportedModule(module.eval(), run, getattr(module.config, "num_channels", 3), takes_mask)
