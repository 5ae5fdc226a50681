"""Triton kernels to cubins: in parallel, in processes of their own, and cached on disk.

Compiling needs no GPU. With the cache warm, Triton is not even imported.
"""

import hashlib
import importlib
import logging
import multiprocessing
import os
import tempfile
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson

from gpu import kernels
from gpu.files import write_atomically
from gpu.kernels.launch import Kernel
from gpu.progress import Progress

log = logging.getLogger(__name__)

TRITON_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32"}
_MOST_WORKERS = 16


@dataclass(frozen=True)
class Binary:
    """`parameters` are the names of the pointers and sizes, in the order in which they are passed."""

    entry: str
    parameters: tuple[str, ...]
    shared_bytes: int
    cubin: bytes


def jit_function(kernel: Kernel) -> Any:
    module, name = kernel.function.split(".")
    return getattr(importlib.import_module(f"gpu.kernels.jit.{module}"), name)


def compile_kernels(
    wanted: Collection[Kernel], arch: int, cache_dir: Path, progress: Progress
) -> dict[Kernel, Binary]:
    """`arch` is the compute capability as one number, such as 90."""
    paths = {kernel: cache_dir / "kernels" / _fingerprint(kernel, arch) for kernel in wanted}
    binaries = {kernel: binary for kernel, path in paths.items() if (binary := _read(path))}
    missing = [kernel for kernel in paths if kernel not in binaries]
    if not missing:
        return binaries
    progress("Compiling kernels", 0, len(missing))
    workers = min(len(missing), len(os.sched_getaffinity(0)), _MOST_WORKERS)
    with (
        tempfile.TemporaryDirectory(prefix="convserve-") as scratch,
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (scratch,)) as pool,
    ):
        jobs = {pool.submit(_compile, kernel, arch): kernel for kernel in missing}
        for done, job in enumerate(as_completed(jobs), 1):
            binaries[jobs[job]] = binary = job.result()
            _write(paths[jobs[job]], binary)
            progress("Compiling kernels", done, len(missing))
    return binaries


def _start_worker(scratch: str) -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_CACHE_DIR"] = scratch


def _compile(kernel: Kernel, arch: int) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = jit_function(kernel)
    names = function.arg_names
    types = {role: f"*{TRITON_TYPES[dtype]}" for role, dtype in kernel.pointers}
    # Without the promise of alignment, loads are neither vectorised nor pipelined.
    aligned = {(names.index(role),): [["tt.divisibility", 16]] for role in types}
    types |= dict.fromkeys(kernel.sizes, "i32")
    constants = {name: None for name in names if name not in types} | dict(kernel.constants)
    source = ASTSource(function, {name: types.get(name, "constexpr") for name in names}, constants, aligned)
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    parameters = tuple(name for name in names if name in types)
    return Binary(compiled.metadata.name, parameters, compiled.metadata.shared, compiled.asm["cubin"])


def _fingerprint(kernel: Kernel, arch: int) -> str:
    return hashlib.sha256(repr((kernel, arch, _toolchain())).encode()).hexdigest()[:32]


@cache
def _toolchain() -> str:
    """Changes with Triton's version, with any kernel's source, and with the way that they are compiled."""
    sources = [*sorted((Path(kernels.__file__).parent / "jit").glob("*.py")), Path(__file__)]
    return version("triton") + hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _write(path: Path, binary: Binary) -> None:
    """A checksum, a line of JSON, and the cubin."""
    body = orjson.dumps([binary.entry, binary.parameters, binary.shared_bytes]) + b"\n" + binary.cubin
    try:
        write_atomically(path, hashlib.sha256(body).digest() + body)
    except OSError as error:
        log.warning("Cannot cache a kernel in %s: %s. Set --cache-dir.", path.parent, error.strerror)


def _read(path: Path) -> Binary | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, body = data[:32], data[32:]
    if hashlib.sha256(body).digest() != checksum:
        return None
    header, cubin = body.split(b"\n", 1)
    entry, parameters, shared_bytes = orjson.loads(header)
    return Binary(entry, tuple(parameters), shared_bytes, cubin)
