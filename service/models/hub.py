"""Models from the Hugging Face hub: `hf:OWNER/REPO[/FILE.onnx][@REVISION]`."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpu.errors import ModelError
from gpu.graph.onnx_file import external_files, read_structure
from service.config.text_files import read_json_object
from service.models.resnet import WEIGHTS_FILE, is_resnet

log = logging.getLogger(__name__)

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


def download(reference: HubReference) -> tuple[Path, Sequence[Path]]:
    """Downloads a model, or finds it in the cache when offline. Returns the ONNX file, or the folder of a
    ResNet or of a model to export; and the folders of its side files: its own, then the repository's root."""
    side_files = {name: _fetch(reference, name) for name in _SIDE_FILES}
    config = side_files["config.json"]
    buildable = not reference.file and config and is_resnet(read_json_object(config))
    if buildable and (weights := _fetch(reference, WEIGHTS_FILE)):
        return weights.parent, [weights.parent]
    for name in [reference.file] if reference.file else _USUAL_FILES:
        if path := _fetch(reference, name):
            folder = PurePosixPath(name).parent
            beside = _SIDE_FILES if folder.parts else ()
            for other in (*external_files(read_structure(path)), *beside):
                _fetch(reference, str(folder / other))
            return path, [path.parent, path.parents[len(folder.parts)]]
    if not reference.file and config and _is_exportable(config, side_files["preprocessor_config.json"]):
        return config.parent, [config.parent]
    wanted = reference.file or f"{' or '.join(_USUAL_FILES)}, and no timm or transformers model for images"
    raise ModelError(
        f"hf:{reference.repo} has no {wanted}, or the hub cannot be reached and it is not cached; "
        "name a file as hf:OWNER/REPO/FILE.onnx, or give a local path"
    )


def download_weights(reference: HubReference) -> None:
    """Downloads the safetensors of a model to export. Pickled weights are never read: they can hold code."""
    if not _fetch(reference, WEIGHTS_FILE):
        raise ModelError(f"hf:{reference.repo} has no ONNX file, and no {WEIGHTS_FILE} to export")


def _is_exportable(config_path: Path, preprocessor: Path | None) -> bool:
    config = read_json_object(config_path)
    is_for_images = preprocessor and "sampling_rate" not in read_json_object(preprocessor)
    return "pretrained_cfg" in config or bool(config.get("architectures") and is_for_images)


def _fetch(reference: HubReference, name: str) -> Path | None:
    """Downloads one file, or returns None if the repository lacks it."""
    from huggingface_hub import errors, hf_hub_download  # slow to import, and only the hub needs it

    try:
        return Path(hf_hub_download(reference.repo, name, revision=reference.revision))
    except errors.LocalEntryNotFoundError as error:
        if _counts_as_absent(reference, name, cause := error.__cause__):
            return None
        raise ModelError(
            f"cannot download {name} of hf:{reference.repo}, and it is not cached: "
            f"{' '.join(str(cause).split())}; try again, or set HF_HUB_OFFLINE=1 to use the cache alone"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"hf:{reference.repo} has no revision {reference.revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"hf:{reference.repo} does not exist, or needs a token in HF_TOKEN") from error
    except Exception as error:  # the client lets its HTTP library's errors through
        raise ModelError(f"cannot download {name} of hf:{reference.repo}: {error}") from error


def _counts_as_absent(reference: HubReference, name: str, cause: BaseException | None) -> bool:
    """Whether a file that is not cached, and that the hub did not give, is taken not to exist. That needs a
    404, now or in the cache, or else a machine that is offline, where the cache is all there is."""
    import huggingface_hub as hub

    if cause is None or isinstance(cause, hub.errors.OfflineModeIsEnabled):
        return True
    # The cache gives a marker for a 404 that it has seen.
    if hub.try_to_load_from_cache(reference.repo, name, revision=reference.revision) is not None:
        return True
    if isinstance(cause, hub.errors.HfHubHTTPError):
        return cause.response.status_code == 404
    try:
        hub.get_hf_file_metadata(
            hub.hf_hub_url(reference.repo, ".gitattributes", revision=reference.revision)
        )
    except hub.errors.HfHubHTTPError:
        return False
    except Exception:  # as above
        log.warning("The hub cannot be reached, so hf:%s goes without any %s.", reference.repo, name)
        return True
    return False
