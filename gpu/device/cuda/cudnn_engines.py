"""Convolutions through cuDNN's graph API. Import it only after `discovery.load_libraries`."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from typing import Any

import cudnn
import numpy as np

from gpu.device.interface import NAN_BYTE, Device
from gpu.device.streams import Call
from gpu.errors import DeviceError
from gpu.kernels.precision import DTYPES, Math
from gpu.kernels.problems import ConvProblem, Operand
from gpu.providers.cudnn import leaky_slope
from gpu.providers.interface import Candidate

_UIDS = {"x": 1, "w": 2, "bias": 3, "residual": 4, "y": 5, "scale": 6}
_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16", "int8": "INT8"}
_PROBED_ELEMENTS = 1 << 16


class Cudnn:
    """A device's cuDNN handle, and its engines for each problem.

    An algorithm is cuDNN's own name for an engine and its knobs, such as "eng41_k2=5_k13=1".
    It is found again by name in the ranking. The front end's way to rebuild a plan from its knobs
    loses the deprecated ones, which the fastest engines for three or four channels depend on.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._rankings: dict[ConvProblem, _EngineList] = {}
        with _errors():
            self.handle = cudnn.create_handle()

    def close(self) -> None:
        self._rankings.clear()
        with suppress(RuntimeError):
            cudnn.destroy_handle(self.handle)

    def versions(self) -> dict[str, str]:
        """The versions of cuDNN, its front end and cuBLAS, whose kernels some engines are."""
        versions = {"cudnn": str(cudnn.backend_version()), "cudnn_frontend": cudnn.__version__}
        with suppress(metadata.PackageNotFoundError):
            versions["cublas"] = metadata.version("nvidia-cublas")
        return versions

    def rank(self, problem: ConvProblem) -> list["_Engine"]:
        try:
            ranking = self._ranking(problem)
        except DeviceError:
            return []
        return [_Engine(ranking, algorithm) for algorithm in ranking.indices]

    def build(self, problem: ConvProblem, algorithm: str) -> "_ExecutionPlan":
        return self._ranking(problem).build(algorithm)

    def _ranking(self, problem: ConvProblem) -> "_EngineList":
        if problem not in self._rankings:
            self._rankings[problem] = _EngineList(self, problem)
        return self._rankings[problem]


@dataclass(frozen=True)
class _ExecutionPlan:
    graph: Any
    index: int
    handle: Any
    workspace_bytes: int

    def bind(self, addresses: Mapping[str, int], stream: int) -> Call:
        pointers = {uid: addresses[role] for role, uid in _UIDS.items() if role in addresses}

        def call() -> None:
            with _errors():
                cudnn.set_stream(self.handle, stream)
                try:
                    self.graph.execute_plan_at_index(
                        pointers, addresses["workspace"], self.index, self.handle
                    )
                finally:
                    cudnn.set_stream(self.handle, 0)  # the handle outlives the stream

        return call


class _EngineList:
    """cuDNN's heuristic ranking of its engines for one problem.

    The front end does not tell an engine's notes. It can only bar the engines that have one, for good,
    so each set of notes is asked of a graph of its own. Asking builds the engine's plan, which is then kept.
    """

    def __init__(self, library: Cudnn, problem: ConvProblem) -> None:
        self.library, self.problem = library, problem
        self._unused = graph = self._query()
        self._graphs: dict[frozenset[str], Any] = {}
        self._plans: dict[str, _ExecutionPlan] = {}
        self.indices: dict[str, int] = {}
        for index in range(graph.get_execution_plan_count()):
            self.indices.setdefault(graph.get_plan_name_at_index(index), index)

    def build(self, algorithm: str) -> _ExecutionPlan:
        if algorithm not in self.indices:
            raise DeviceError(f"cuDNN does not offer {algorithm} for this convolution")
        return self._plans.get(algorithm) or self._build_in(self._graph_without(frozenset()), algorithm)

    def has_any_note(self, algorithm: str, notes: frozenset[str]) -> bool:
        graph = self._graph_without(notes)
        try:
            self._build_in(graph, algorithm)
        except DeviceError as error:
            return "Deselecting" in str(error)
        return False

    def _build_in(self, graph: Any, algorithm: str) -> _ExecutionPlan:
        with _errors():
            graph.build_plan_at_index(index := self.indices[algorithm])
            workspace_bytes = graph.get_workspace_size_plan_at_index(index)
        return self._plans.setdefault(
            algorithm, _ExecutionPlan(graph, index, self.library.handle, workspace_bytes)
        )

    def _graph_without(self, notes: frozenset[str]) -> Any:
        if notes not in self._graphs:
            graph, self._unused = self._unused or self._query(), None
            if notes:
                graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in notes])
            self._graphs[notes] = graph
        return self._graphs[notes]

    def _query(self) -> Any:
        with _errors():
            graph = _operation_graph(self.problem, self.library.handle)
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            return graph


@dataclass(frozen=True)
class _Engine:
    ranking: _EngineList
    algorithm: str

    @cached_property
    def _plan(self) -> _ExecutionPlan:
        return self.ranking.build(self.algorithm)

    def has_any_note(self, notes: Collection[str]) -> bool:
        return self.ranking.has_any_note(self.algorithm, frozenset(notes))

    def workspace_bytes(self) -> int:
        return self._plan.workspace_bytes

    def keeps_nan(self) -> bool:
        """Runs the engine on operands that are all NaN, into zeros, and looks at both ends of the output."""
        device, operands = self.ranking.library.device, self.ranking.problem.operands()
        channels, y = operands["y"].dims[-1], operands.pop("y").with_gaps
        read_bytes = max(operand.with_gaps.nbytes for operand in operands.values())
        pixels = max(1, min(y.size, _PROBED_ELEMENTS) // y.dims[-1])
        ends = np.zeros((2, pixels, y.dims[-1]), DTYPES[y.dtype])
        with ExitStack() as stack:
            sizes = (read_bytes, y.nbytes, self._plan.workspace_bytes)
            nans, output, workspace = (stack.enter_context(device.memory(nbytes)) for nbytes in sizes)
            stream = stack.enter_context(device.stream())
            stream.fill(nans, NAN_BYTE, read_bytes)
            stream.fill(output, 0, y.nbytes)
            addresses = dict.fromkeys(operands, nans) | {"y": output, "workspace": workspace}
            stream.bind(self.ranking.problem, Candidate("cudnn", self.algorithm), addresses)()
            stream.read(output, ends[0])
            stream.read(output + y.nbytes - ends[1].nbytes, ends[1])
            stream.synchronize()
        return bool(np.isnan(ends[..., :channels].astype(np.float32)).all())


def _operation_graph(problem: ConvProblem, handle: Any) -> Any:
    operands, window, wide = problem.operands(), problem.window, cudnn.data_type.FLOAT
    stored = getattr(cudnn.data_type, _TYPES[problem.math.dtype])
    graph = cudnn.pygraph(
        io_data_type=stored, intermediate_data_type=wide, compute_data_type=wide, handle=handle
    )

    def tensor(role: str) -> Any:
        own = getattr(cudnn.data_type, _TYPES[operands[role].dtype])
        return graph.tensor(*_dims_and_strides(operands[role]), data_type=own, uid=_UIDS[role])

    sums = cudnn.data_type.INT32 if problem.math is Math.INT8 else wide
    y = graph.conv_fprop(
        image=tensor("x"),
        weight=tensor("w"),
        pre_padding=list(window.pad_before),
        post_padding=list(window.pad_after),
        stride=list(window.stride),
        dilation=list(window.dilation),
        compute_data_type=sums,
    )
    if problem.math is Math.INT8:
        y = graph.mul(a=y.set_data_type(sums), b=tensor("scale"))
    # The precompiled engines match this order: residual, bias, activation.
    if problem.residual:
        y = graph.add(a=y, b=tensor("residual"))
    y = graph.bias(input=y, bias=tensor("bias"))
    if problem.activation == "relu":
        y = graph.relu(input=y)
    elif problem.activation == "silu":
        y = graph.swish(input=y)
    elif (slope := leaky_slope(problem)) is not None:
        y = graph.leaky_relu(input=y, negative_slope=slope)
    dims, strides = _dims_and_strides(operands["y"])
    y.set_output(True).set_uid(_UIDS["y"]).set_dim(dims).set_stride(strides)
    graph.validate()
    graph.build_operation_graph()
    return graph


def _dims_and_strides(operand: Operand) -> tuple[list[int], list[int]]:
    """An NHWC operand's dimensions and strides, in the NCHW order in which cuDNN lists them."""
    n, h, w, c = (1, 1, 1, *operand.dims)[-4:]
    pitch = operand.pitch or c
    return [n, c, h, w], [h * w * pitch, 1, w * pitch, pitch]


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:
        raise DeviceError("cuDNN: " + " ".join(str(error).split())[:200]) from error
