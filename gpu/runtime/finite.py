"""Looking for NaN and infinity in large outputs on the device, so that the host need not read them again."""

from gpu.kernels.launch import Kernel, Launch, ceil_div, describe
from gpu.kernels.problems import Operand
from gpu.plan.program import Program
from gpu.runtime.loaded_program import LoadedProgram

_BLOCK = 4096
# Below this, the host has looked before the device has answered.
MIN_SCANNED_BYTES = 1 << 19


def kernels_of(program: Program) -> set[Kernel]:
    """The kernels that running a program needs: its steps', and those that scan its outputs."""
    launches = [step.choice.launch for step in program.steps] + [
        launch for _, launch in _scans(program, None)
    ]
    return {launch.kernel for launch in launches if launch}


def scan_outputs(loaded: LoadedProgram, rows: int | None) -> bool:
    """Queues a scan of the first `rows`, or of all, whose result is the workspace's first int32. Returns
    False instead where the host should look for itself."""
    context, workspace = loaded.context, loaded.context.workspace_address
    if scans := _scans(loaded.program, rows):
        context.stream.fill(workspace, 0, 4)
    for offset, launch in scans:
        context.stream.bind_launch(launch, {"values": context.activations + offset, "found": workspace})()
    return bool(scans)


def read_only_scan(nbytes: int) -> Launch:
    """A launch that loads every cache line of "values". Its result does not matter."""
    return _scan(Operand((ceil_div(nbytes, 4),), "float32"))


def _scans(program: Program, rows: int | None) -> list[tuple[int, Launch]]:
    ports = [port for port in program.outputs.values() if port.dtype.startswith("float") or not port.place]
    if sum(port.place.nbytes for port in ports if port.place) < MIN_SCANNED_BYTES:
        return []
    scans = []
    for port in ports:
        if not port.place or port.dtype == "float64":
            return []
        values = Operand((rows, *port.dims[1:]) if rows else port.dims, port.dtype)
        scans.append((port.place.offset, _scan(values)))
    return scans


def _scan(values: Operand) -> Launch:
    operands, grid = {"values": values, "found": Operand((1,), "int32")}, (ceil_div(values.size, _BLOCK),)
    return describe(
        "scan", ".compare.find_non_finite", grid, operands, {"length": values.size}, {"BLOCK": _BLOCK}
    )
