"""A classifier's labels."""

from pathlib import Path

from gpu.errors import UserError
from service.config.text_files import read_json_object, read_text

# The ImageNet-1k class names (Deng et al., after WordNet), as microsoft/resnet-50 lists them.
_IMAGENET = Path(__file__).with_name("imagenet_labels.txt")


def read_labels(folder: Path, own: Path | list[str] | None) -> dict[int, str]:
    """Reads the labels by class index. `own`, from the config file, wins over labels.txt, and that over
    config.json."""
    if isinstance(own, list):
        return dict(enumerate(own))
    if own or (folder / "labels.txt").exists():
        return _read_lines(own or folder / "labels.txt")
    path = folder / "config.json"
    config = read_json_object(path)
    try:
        if names := config.get("id2label") or config.get("label_names"):
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(index): str(label) for index, label in pairs}
        # timm leaves the labels out where they are ImageNet's.
        tag = (config.get("pretrained_cfg") or {}).get("tag") or ""
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"the labels in {path} must map class numbers to names") from error
    return _read_lines(_IMAGENET) if str(tag).endswith("in1k") and config.get("num_classes") == 1000 else {}


def _read_lines(path: Path) -> dict[int, str]:
    """Reads one label from each line. A blank line is a class without a name, and keeps its index."""
    if not (text := read_text(path).rstrip()):
        raise UserError(f"{path} is empty; give one label on each line")
    return dict(enumerate(line.strip() for line in text.split("\n")))
