"""Models from the Hugging Face hub: `hf:OWNER/REPO[/FILE.onnx][@REVISION]`."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpu.errors import ModelError
from gpu.graph.onnx_file import external_files, read_structure
from service.config.text_files import read_json_object
from service.models.resnet import WEIGHTS_FILE, is_resnet

_REFERENCE = re.compile(r"hf:([\w.-]+/([\w.-]+))(?:/([^@]+\.onnx))?(?:@(.+))?")
_SIDE_FILES = ("config.json", "preprocessor_config.json", "labels.txt")
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")


@dataclass(frozen=True)
class HubReference:
    """A parsed `hf:` argument. `name` is the repository's name without its owner."""

    repo: str
    name: str
    file: str | None
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> "HubReference":
        if not (match := _REFERENCE.fullmatch(text)):
            raise ModelError(f"{text!r} is not of the form hf:OWNER/REPO[/FILE.onnx][@REVISION]")
        return cls(*match.groups())


def download(reference: HubReference) -> tuple[Path, Path]:
    """Downloads a model, or finds it in the cache when offline. Returns the ONNX file or the ResNet's folder,
    and the folder of its side files."""
    side_files = {name: _fetch(reference, name) for name in _SIDE_FILES}
    config = side_files["config.json"]
    buildable = not reference.file and config and is_resnet(read_json_object(config))
    if buildable and (weights := _fetch(reference, WEIGHTS_FILE)):
        return weights.parent, weights.parent
    for name in [reference.file] if reference.file else _USUAL_FILES:
        if path := _fetch(reference, name):
            folder = PurePosixPath(name).parent
            for data in external_files(read_structure(path)):
                _fetch(reference, str(folder / data))
            beside = [_fetch(reference, str(folder / side)) for side in _SIDE_FILES] if folder.parts else []
            return path, path.parent if any(beside) else path.parents[len(folder.parts)]
    wanted = reference.file or f"ResNet in {WEIGHTS_FILE}, and no {' or '.join(_USUAL_FILES)}"
    raise ModelError(
        f"hf:{reference.repo} has no {wanted}, or the hub cannot be reached and it is not cached; "
        "name a file as hf:OWNER/REPO/FILE.onnx, or give a local path"
    )


def _fetch(reference: HubReference, name: str) -> Path | None:
    """Downloads one file, or returns None if the repository lacks it."""
    from huggingface_hub import errors, hf_hub_download  # slow to import, and only the hub needs it

    try:
        return Path(hf_hub_download(reference.repo, name, revision=reference.revision))
    except errors.EntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"hf:{reference.repo} has no revision {reference.revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"hf:{reference.repo} does not exist, or needs a token in HF_TOKEN") from error
    except Exception as error:  # the client lets its HTTP library's errors through
        raise ModelError(f"cannot download {name} of hf:{reference.repo}: {error}") from error
