"""A classifier's labels."""

from collections.abc import Sequence
from pathlib import Path

from gpu.errors import UserError
from service.config.text_files import read_json_object, read_text

# The ImageNet-1k class names (Deng et al., after WordNet), as microsoft/resnet-50 lists them.
_IMAGENET = Path(__file__).with_name("imagenet_labels.txt")


def read_labels(folders: Sequence[Path], own: Path | list[str] | None) -> dict[int, str]:
    """Reads the labels that are listed in the order of the classes. `own`, from the config file, wins over a
    labels.txt in the folders."""
    if isinstance(own, list):
        return dict(enumerate(own))
    files = (folder / "labels.txt" for folder in folders)
    return read_label_file(path) if (path := own or next(filter(Path.exists, files), None)) else {}


def read_numbered_labels(folders: Sequence[Path]) -> dict[int, str]:
    """Reads the labels from the first config.json that has any. Each is at its own index, so some classes may
    have none."""
    return next(filter(None, (_from_config(folder / "config.json") for folder in folders)), {})


def _from_config(path: Path) -> dict[int, str]:
    config = read_json_object(path)
    try:
        if names := config.get("id2label") or config.get("label_names"):
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(index): str(label) for index, label in pairs}
        # timm leaves the labels out where they are ImageNet's.
        tag = (config.get("pretrained_cfg") or {}).get("tag") or ""
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"the labels in {path} must map class numbers to names") from error
    return (
        read_label_file(_IMAGENET) if str(tag).endswith("in1k") and config.get("num_classes") == 1000 else {}
    )


def read_label_file(path: Path) -> dict[int, str]:
    """Reads one label from each line. A blank line is a class without a name, and keeps its index."""
    if not (text := read_text(path).rstrip()):
        raise UserError(f"{path} is empty; give one label on each line")
    return dict(enumerate(line.strip() for line in text.split("\n")))
