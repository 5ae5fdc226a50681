"""Keeps probes in the cache folder, so that a later start on a GPU needs no session of ONNX Runtime."""

import hashlib
import io
import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from gpu.files import write_atomically
from gpu.graph.ir import InputShapes
from gpu.graph.onnx_file import signature, without_weights
from gpu.graph.probe import Probe
from service import __version__
from service.models.fingerprints import Fingerprint

log = logging.getLogger(__name__)

_MAX_BYTES = 32 << 20


def probe_path(
    cache_dir: Path, files: Sequence[Fingerprint], model: onnx.ModelProto, shapes: Sequence[InputShapes]
) -> Path:
    """Where the probe on noise belongs, of a model that was read from these files."""
    digest = hashlib.sha256(repr((__version__, onnxruntime.__version__, list(shapes[:1]))).encode())
    digest.update(b"".join(each.digest for each in files) + without_weights(model).SerializeToString())
    return cache_dir / "probes" / f"{digest.hexdigest()[:32]}.npz"


def read_probe(path: Path, model: onnx.ModelProto) -> Probe | None:
    """None if the file is missing or damaged."""
    declared = signature(model)
    try:
        with np.load(io.BytesIO(path.read_bytes())) as stored:
            inputs = {x.name: stored[f"input{index}"] for index, x in enumerate(declared.inputs)}
            outputs = {y.name: stored[f"output{index}"] for index, y in enumerate(declared.outputs)}
            return Probe(inputs, outputs, is_users=False, mergeable=bool(stored["mergeable"]))
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        return None


def write_probe(path: Path, probe: Probe) -> None:
    """Stores a probe, unless it is large or has strings."""
    arrays = {f"input{index}": x for index, x in enumerate(probe.inputs.values())}
    arrays |= {f"output{index}": y for index, y in enumerate(probe.outputs.values())}
    if sum(x.nbytes for x in arrays.values()) > _MAX_BYTES or any(x.dtype == object for x in arrays.values()):
        return
    np.savez(file := io.BytesIO(), allow_pickle=False, mergeable=probe.mergeable, **arrays)
    try:
        write_atomically(path, file.getvalue())
    except OSError as error:
        log.info("Cannot cache a model's probe in %s: %s.", path.parent, error.strerror)
