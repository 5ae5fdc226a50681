"""From a network to programs: a kernel for each step and a place for each buffer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import assert_never

from gpu.errors import ModelError
from gpu.graph.ir import Graph, Port
from gpu.graph.network import Network
from gpu.kernels import problems, simple
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.memory import Lifetime, align, lay_out
from gpu.plan.program import Choice, Place, PlacedPort, Program, Step
from gpu.plan.ranking import Engine, choose_convolution
from gpu.plan.tasks import Task, Weight, lower

# The kernels index with 32 bits, and a tile may reach a little past the end of its tensor.
_MOST_ELEMENTS = 2**31 - 2**24


@dataclass(frozen=True)
class PlannedNetwork:
    programs: tuple[Program, ...]
    weights: tuple[tuple[Place, Weight], ...]
    weight_bytes: int


def lower_network(network: Network, precision: Precision) -> dict[int, list[Task]]:
    tasks = {
        batch: [lower(node, precision) for node in graph.nodes] for batch, graph in network.graphs.items()
    }
    for batch, steps in tasks.items():
        for task in steps:
            if any(operand.size > _MOST_ELEMENTS for operand in task.problem.operands().values()):
                raise ModelError(f"{task.name!r} is too large at batch {batch}; lower --max-batch-size")
    return tasks


def choose(problem: Problem, rank: Callable[[ConvProblem], Sequence[Engine]], workspace_limit: int) -> Choice:
    match problem:
        case problems.ConvProblem():
            return choose_convolution(problem, rank(problem), workspace_limit)
        case problems.LayoutProblem():
            launch = simple.layout(problem)
        case problems.PointwiseProblem():
            launch = simple.pointwise(problem)
        case problems.PoolProblem():
            launch = simple.pool(problem)
        case problems.GlobalMeanProblem():
            launch = simple.global_mean(problem)
        case problems.SoftmaxProblem():
            launch = simple.softmax(problem)
        case _:
            assert_never(problem)
    return Choice("triton", launch.algorithm, Precision.FP32.value, launch=launch)


def assemble(
    network: Network, tasks: Mapping[int, Sequence[Task]], choices: Mapping[Problem, Choice]
) -> PlannedNetwork:
    """Every bucket reads one copy of the weights, laid out in the order of their use."""
    weights: dict[str, tuple[Place, Weight]] = {}
    end = 0
    for task in (task for steps in tasks.values() for task in steps):
        for role, weight in task.weights.items():
            if weight.key not in weights:
                nbytes = task.problem.operands()[role].nbytes
                weights[weight.key] = Place("weights", end, nbytes), weight
                end += align(nbytes)
    places = {key: place for key, (place, _) in weights.items()}
    programs = (
        _program(batch, network.graphs[batch], steps, choices, places) for batch, steps in tasks.items()
    )
    return PlannedNetwork(tuple(programs), tuple(weights.values()), end)


def _program(
    batch: int,
    graph: Graph,
    tasks: Sequence[Task],
    choices: Mapping[Problem, Choice],
    weights: Mapping[str, Place],
) -> Program:
    lifetimes = _lifetimes(graph, tasks)
    offsets, activation_bytes = lay_out(lifetimes)
    places = {key: Place("activations", offsets[key], life.nbytes) for key, life in lifetimes.items()}

    def step(task: Task) -> Step:
        buffers = {role: places[tensor.id] for role, tensor in task.tensors.items()}
        buffers |= {role: weights[weight.key] for role, weight in task.weights.items()}
        return Step(task.name, task.op_type, task.problem, choices[task.problem], buffers)

    def placed(ports: Sequence[Port]) -> dict[str, PlacedPort]:
        return {port.name: PlacedPort(port.dims, port.dtype, places[port.tensor.id]) for port in ports}

    return Program(
        batch, placed(graph.inputs), tuple(map(step, tasks)), placed(graph.outputs), activation_bytes
    )


def _lifetimes(graph: Graph, tasks: Sequence[Task]) -> dict[int, Lifetime]:
    """Inputs live to the end, like outputs, so that a replay can be repeated and timed."""
    lifetimes = {
        port.tensor.id: Lifetime(problems.Operand(port.dims, port.dtype).nbytes, 0, len(tasks))
        for port in graph.inputs
    }
    kept = {port.tensor.id for port in graph.inputs + graph.outputs}
    for index, task in enumerate(tasks):
        operands = task.problem.operands()
        for role, tensor in task.tensors.items():
            first = lifetimes[tensor.id].first_step if tensor.id in lifetimes else index
            lifetimes[tensor.id] = Lifetime(
                operands[role].nbytes, first, len(tasks) if tensor.id in kept else index
            )
    return lifetimes
