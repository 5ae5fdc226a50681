"""The peer: PyTorch with channels_last, `torch.compile`, Inductor freezing, `cudnn.benchmark` and one
CUDA graph, on an input that is already in the precision and layout that it wants.

Each case lives in a process of its own, out of reach of this process's L2 set-aside. They compile side
by side, but each has the GPU to itself while it picks its algorithms and while it is timed.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from gpu.bench.listing import Listing
from gpu.device.cuda.timing import time_calls
from gpu.errors import UserError
from gpu.graph.tensors import Array
from gpu.kernels.precision import Precision
from gpu.processes import spawn

_EXIT_SECONDS = 10


@dataclass(frozen=True)
class PeerCase:
    """A model and its inputs for the peer. `build` makes the float32 module, in the child process."""

    build: Callable[[], Any]
    inputs: Sequence[Array]
    precision: Precision
    device: str


class Peer:
    """The process that runs one case."""

    def __init__(self, case: PeerCase) -> None:
        self._process, self._pipe = spawn(_serve)
        self._pipe.send(case)

    def wait_until_compiled(self) -> None:
        self._receive()

    def capture(self) -> list[Array]:
        """Has the peer pick its algorithms and capture its graph, and returns its outputs."""
        self._pipe.send(None)
        return list(self._receive())

    def time(self, repeats: int) -> list[float]:
        self._pipe.send(repeats)
        return list(self._receive())

    def close(self) -> None:
        self._pipe.close()
        self._process.join(_EXIT_SECONDS)
        self._process.kill()

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except EOFError:
            raise UserError("the PyTorch process ended; its error is above") from None
        if isinstance(answer, UserError):
            raise answer
        return answer


def rebuild(listing: Listing) -> Any:
    from gpu.bench.torch_module import rebuild_module

    return rebuild_module(listing)


def _serve(pipe: Connection) -> None:
    os.dup2(2, 1)  # stdout is the benchmark's report
    case: PeerCase = pipe.recv()
    # A pool of compilers in each of these processes would only fight over the cores.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.pop("TRITON_INTERPRET", None)
    import torch
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    torch.cuda.set_device(case.device)
    torch.backends.cudnn.benchmark = config.freezing = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = (
        case.precision is not Precision.FP32
    )
    dtype = getattr(torch, case.precision.math.dtype)
    try:
        module = case.build().eval().to(case.device, dtype, memory_format=torch.channels_last)
    except UserError as error:
        pipe.send(error)
        return
    inputs = [torch.from_numpy(array).to(case.device, dtype) for array in case.inputs]
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]

    def inductor_then_wait(traced: Any, example_inputs: Any) -> Any:
        compiled = compile_fx(traced, example_inputs)
        torch.cuda.synchronize()
        pipe.send(None)
        pipe.recv()
        return compiled

    compiled = torch.compile(module, backend=inductor_then_wait, fullgraph=True, dynamic=False)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.stream(stream):
        for _ in range(3):
            compiled(*inputs)
        with torch.cuda.graph(graph, stream=stream):
            outputs = compiled(*inputs)
        graph.replay()
        pipe.send(
            [
                np.array(output.float().cpu())
                for output in (outputs if isinstance(outputs, list) else [outputs])
            ]
        )
        with suppress(EOFError):
            while True:
                pipe.send(time_calls(stream.cuda_stream, graph.replay, pipe.recv()))
