"""The compiler: Triton kernels to cubins, in parallel child processes, cached on disk.

Compiling needs no GPU. With the cache warm, Triton is not even imported.
"""

import hashlib
import importlib
import logging
import math
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson

from gpu.files import write_atomically
from gpu.kernels.fingerprint import digest, kernel_fingerprint
from gpu.kernels.launch import Chip, Kernel, nested
from gpu.processes import die_with
from gpu.progress import Progress
from gpu.providers.interface import Failure

log = logging.getLogger(__name__)

_TRITON_TYPES = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "bool": "u8",
} | {f"{sign}int{bits}": f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_MAX_WORKERS = 16
# Raise this with any change here that alters the code of a kernel, which outdates the stored times.
_REVISION = "1"
OUT_OF_TIME = "out_of_time", "the time for tuning ran out"


@dataclass(frozen=True)
class Binary:
    """A compiled kernel. `parameters` names its pointers and sizes, in the order in which they are passed."""

    entry: str
    parameters: tuple[str, ...]
    shared_bytes: int
    dependent: bool
    cubin: bytes


def jit_function(kernel: Kernel) -> Any:
    module, name = kernel.function.rsplit(".", 1)
    return getattr(importlib.import_module(module, "gpu.kernels.jit"), name)


def compile_kernels(
    wanted: Collection[Kernel],
    arch: int,
    cache_dir: Path,
    progress: Progress,
    deadline: float = math.inf,
    runs_on: int | None = None,
) -> tuple[dict[Kernel, Binary], dict[Kernel, Failure]]:
    """Compiles kernels for a compute capability such as 90. Returns the binaries, and the failures.

    If they are to run on a later one, its machine code is made from the earlier one's PTX.
    """
    runs_on = runs_on or arch
    paths = {kernel: cache_dir / "kernels" / _cache_name(kernel, arch, runs_on) for kernel in wanted}
    binaries = {kernel: binary for kernel, path in paths.items() if (binary := _read(path))}
    missing = [kernel for kernel in paths if kernel not in binaries]
    failures: dict[Kernel, Failure] = {}
    if not missing:
        return binaries, failures
    progress("Compiling kernels", 0, len(missing))
    # A worker takes as long to start as a few kernels do to compile.
    workers = min(math.ceil(len(missing) / 3), len(os.sched_getaffinity(0)), _MAX_WORKERS)
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(prefix="convserve-") as scratch,
        ProcessPoolExecutor(workers, spawn, _start_worker, (scratch, os.getpid())) as pool,
    ):
        jobs = {pool.submit(_try_to_compile, kernel, arch, runs_on, deadline): kernel for kernel in missing}
        for done, job in enumerate(as_completed(jobs), 1):
            kernel, result = jobs[job], job.result()
            if isinstance(result, Binary):
                binaries[kernel] = result
                _write(paths[kernel], result)
            else:
                failures[kernel] = result
            progress("Compiling kernels", done, len(missing))
    return binaries, failures


def compile_for(
    chip: Chip,
    wanted: Collection[Kernel],
    cache_dir: Path,
    progress: Progress,
    deadline: float = math.inf,
    runs_on: int | None = None,
) -> tuple[dict[Kernel, Binary], dict[Kernel, Failure]]:
    """As `compile_kernels`, but a kernel that needs more shared memory than the chip has is a failure."""
    binaries, failures = compile_kernels(wanted, chip.arch, cache_dir, progress, deadline, runs_on)
    for kernel in [kernel for kernel, binary in binaries.items() if binary.shared_bytes > chip.shared_bytes]:
        failures[kernel] = "unsupported", f"needs {binaries.pop(kernel).shared_bytes} bytes of shared memory"
    return binaries, failures


def toolchain() -> dict[str, str]:
    """The versions that every Triton kernel's measured time depends on."""
    return {"triton": version("triton"), "compiler": _REVISION}


def _try_to_compile(kernel: Kernel, arch: int, runs_on: int, deadline: float) -> Binary | Failure:
    if time.monotonic() > deadline:
        return OUT_OF_TIME
    try:
        return _compile(kernel, arch, runs_on)
    except Exception as error:  # each stage of the compiler has errors of its own
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return "uncompilable", " ".join(str(cause).split())[-300:]


def _start_worker(scratch: str, parent_pid: int) -> None:
    die_with(parent_pid)
    for name in ("TRITON_INTERPRET", "TRITON_OVERRIDE_ARCH"):
        os.environ.pop(name, None)
    os.environ.update(TRITON_CACHE_DIR=scratch, TRITON_DISABLE_LINE_INFO="1")


def _compile(kernel: Kernel, arch: int, runs_on: int) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    triton.knobs.runtime.add_stages_inspection_hook = _guard_vectors
    function = jit_function(kernel)
    names = function.arg_names
    types = {role: f"*{_TRITON_TYPES[dtype]}" for role, dtype in kernel.pointers}
    # Without the promise of alignment, loads are neither vectorised nor pipelined.
    paths = (role.split(".") for role in types if role not in kernel.unaligned)
    aligned = {(names.index(name), *map(int, items)): [["tt.divisibility", 16]] for name, *items in paths}
    types |= dict.fromkeys(kernel.sizes, "i32")
    signature = nested(types)
    constants: dict[str, Any] = {name: None for name in names if name not in signature}
    for name, value in kernel.constants:
        # A tuple inside a constant must be marked as one itself.
        constants[name] = tuple(map(triton.language.constexpr, value)) if isinstance(value, tuple) else value
    dependent = "DEPENDENT" in names and arch >= 90
    constants |= {"DEPENDENT": True} if dependent else {}
    source = ASTSource(
        function, {name: signature.get(name, "constexpr") for name in names}, constants, aligned
    )
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "arch": f"sm{arch}"}
    compiled = triton.compile(source, GPUTarget("cuda", runs_on, 32), options)
    parameters = tuple(sorted(types, key=lambda name: names.index(name.partition(".")[0])))
    return Binary(
        compiled.metadata.name, parameters, compiled.metadata.shared, dependent, compiled.asm["cubin"]
    )


def _guard_vectors(backend: Any, stages: dict[str, Callable[..., Any]], *_: Any) -> None:
    to_ptx = stages["ptx"]
    stages["ptx"] = lambda llvm_ir, metadata: to_ptx(without_vector_promises(llvm_ir), metadata)


def without_vector_promises(llvm_ir: str) -> str:
    """Removes the no-overflow flags from integer vector instructions, to avoid a miscompilation.

    Triton 3.6's LLVM pairs up index arithmetic, and promises that no lane overflows although an unused one
    does. Its back end keeps such a pair in one 64-bit register, where that lane spills into the other, and
    the kernel reads wrong addresses. Dropping a promise is always valid.
    """
    return re.sub(r"(?: (?:nuw|nsw|exact|disjoint|nneg))+(?= <\d+ x i\d+>)", "", llvm_ir)


def _cache_name(kernel: Kernel, arch: int, runs_on: int) -> str:
    return digest([kernel_fingerprint(kernel), arch, runs_on, _compiler_digest()])[:32]


@cache
def _compiler_digest() -> str:
    """A digest of Triton's version and of this file."""
    return hashlib.sha256(version("triton").encode() + Path(__file__).read_bytes()).hexdigest()


def _write(path: Path, binary: Binary) -> None:
    """Caches a binary as a checksum, a line of JSON, and the cubin."""
    body = (
        orjson.dumps([binary.entry, binary.parameters, binary.shared_bytes, binary.dependent])
        + b"\n"
        + binary.cubin
    )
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
    entry, parameters, shared_bytes, dependent = orjson.loads(header)
    return Binary(entry, tuple(parameters), shared_bytes, dependent, cubin)
