"""Start-up on one device, top to bottom: plan, allocate, upload, capture, pin."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from gpu.graph.network import Network
from gpu.kernels.precision import Precision
from gpu.kernels.problems import Problem
from gpu.plan.l2 import L2Mode
from gpu.plan.planner import PlannedNetwork, assemble, choose, lower_network
from gpu.plan.program import Choice, ModelPlan, Program
from gpu.progress import Progress, silent
from gpu.runtime.device import Call, Device
from gpu.runtime.loaded import LoadedModel, LoadedProgram
from gpu.runtime.pinning import pinning


@dataclass(frozen=True)
class ModelRequest:
    name: str
    network: Network
    precision: Precision


@dataclass(frozen=True)
class Options:
    workspace_limit: int = 1 << 30
    l2_mode: L2Mode = "auto"
    l2_budget: int | None = None


@dataclass(frozen=True)
class Session:
    """Models that share one activation arena and one workspace, and so must run one at a time."""

    models: Mapping[str, LoadedModel]
    plans: Mapping[str, ModelPlan]


@contextmanager
def open_session(
    device: Device, requests: Sequence[ModelRequest], options: Options, progress: Progress = silent
) -> Iterator[Session]:
    planned = _plan(device, requests, options, progress)
    programs = [program for network in planned.values() for program in network.programs]
    activation_bytes = max(program.activation_bytes for program in programs)
    workspace_bytes = max(program.workspace_bytes for program in programs)
    launches = (step.choice.launch for program in programs for step in program.steps)
    device.prepare({launch.kernel for launch in launches if launch}, progress)
    with ExitStack() as stack:
        activations = stack.enter_context(device.memory(activation_bytes))
        workspace = stack.enter_context(device.memory(workspace_bytes))
        models = {
            name: _load(device, network, activations, workspace, stack, progress)
            for name, network in planned.items()
        }
        policy = stack.enter_context(pinning(device, models, options.l2_mode, options.l2_budget, progress))
        plans = {
            request.name: ModelPlan(
                device.name,
                request.precision.value,
                policy,
                models[request.name].window(),
                planned[request.name].programs,
                planned[request.name].weight_bytes,
                activation_bytes,
                workspace_bytes,
            )
            for request in requests
        }
        yield Session(models, plans)


def _plan(
    device: Device, requests: Sequence[ModelRequest], options: Options, progress: Progress
) -> dict[str, PlannedNetwork]:
    tasks = {request.name: lower_network(request.network, request.precision) for request in requests}
    problems = dict.fromkeys(
        task.problem for model in tasks.values() for steps in model.values() for task in steps
    )
    choices: dict[Problem, Choice] = {}
    for problem in problems:
        choices[problem] = choose(problem, device.rank, options.workspace_limit)
        progress("Planning layers", len(choices), len(problems))
    return {request.name: assemble(request.network, tasks[request.name], choices) for request in requests}


def _load(
    device: Device,
    network: PlannedNetwork,
    activations: int,
    workspace: int,
    stack: ExitStack,
    progress: Progress,
) -> LoadedModel:
    weights = stack.enter_context(device.memory(network.weight_bytes))
    for place, weight in network.weights:
        device.write(weights + place.offset, weight.values())
    programs: dict[int, LoadedProgram] = {}
    for program in network.programs:
        calls = _bind(device, program, {"activations": activations, "weights": weights}, workspace)
        recording = stack.enter_context(closing(device.record(calls)))
        programs[program.batch] = LoadedProgram(device, program, activations, recording)
        progress("Capturing graphs", len(programs), len(network.programs))
    return LoadedModel(weights, network.weight_bytes, programs)


def _bind(device: Device, program: Program, arenas: Mapping[str, int], workspace: int) -> list[Call]:
    calls = []
    for step in program.steps:
        addresses = {role: arenas[place.arena] + place.offset for role, place in step.buffers.items()}
        calls.append(device.bind(step.problem, step.choice, addresses | {"workspace": workspace}))
    return calls
