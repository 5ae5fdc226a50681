"""Compiling for Hopper needs no GPU."""

from dataclasses import replace

from gpu.graph.network import build_network
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem
from gpu.plan import fusion, providers
from gpu.plan.planner import lower_network
from gpu.progress import silent
from gpu.runtime.compiler import OUT_OF_TIME, compile_kernels
from tests.onnx_models import residual_network


def one_kernel_of_each_function(chip):
    [tasks] = lower_network(
        build_network(residual_network(size=128, softmax=True), [1]), Precision.BF16
    ).values()
    launches = []
    for problem in (task.problem for starts in fusion.options(tasks) for task in starts):
        launches += (
            providers.launches(problem, chip)
            if isinstance(problem, ConvProblem)
            else [providers.only_launch(problem)]
        )
    return list({launch.kernel.function: launch.kernel for launch in launches}.values())


def test_kernels_compile_for_sm90_once_and_again_only_where_the_cache_is_damaged(interpreter, tmp_path):
    kernels = one_kernel_of_each_function(interpreter.chip)
    binaries, failures = compile_kernels(kernels, 90, tmp_path, silent)
    assert (len(binaries), failures) == (8, {})
    assert all(binary.cubin.startswith(b"\x7fELF") and binary.dependent for binary in binaries.values())

    damaged = next((tmp_path / "kernels").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-10])
    totals = set()
    again, _ = compile_kernels(kernels, 90, tmp_path, lambda stage, done, total: totals.add(total))
    assert totals == {1}
    assert again.keys() == binaries.keys()


def test_an_older_gpu_gets_no_dependent_launch_and_a_bad_kernel_costs_no_other(interpreter, tmp_path):
    good = next(
        kernel for kernel in one_kernel_of_each_function(interpreter.chip) if "gemm" in kernel.function
    )
    bad = replace(good, warps=3)
    binaries, failures = compile_kernels([bad, good], 80, tmp_path, silent)
    assert not binaries[good].dependent
    assert failures[bad][0] == "uncompilable"
    assert compile_kernels([bad], 80, tmp_path, silent, deadline=0) == ({}, {bad: OUT_OF_TIME})
