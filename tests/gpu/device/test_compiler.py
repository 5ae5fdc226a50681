"""Compiling for Hopper needs no GPU."""

from dataclasses import replace

from gpu.device.compiler import OUT_OF_TIME, compile_kernels, without_vector_promises
from gpu.plan import fusion
from gpu.progress import silent
from gpu.providers.interface import Target
from gpu.providers.table import triton_launches
from tests.devices import tasks_of
from tests.onnx_models import Builder, mobile_network, residual_network


def one_kernel_of_each_function(chip):
    b = Builder()
    x = b.input("N", 4, 4)
    models = [residual_network(size=128, softmax=True), mobile_network(), b.model(b.MatMul(b.Exp(x), x))]
    launches = []
    for tasks in (tasks_of(model, "bf16") for model in models):
        for problem in (task.problem for starts in fusion.fusion_options(tasks) for task in starts):
            launches += triton_launches(problem, Target(chip)).values()
    return list({launch.kernel.function: launch.kernel for launch in launches}.values())


def test_promises_about_integer_vectors_alone_are_dropped():
    lines = ["%a = shl nuw nsw <2 x i32> %x, <i32 28, i32 3>", "%b = shl nuw nsw i32 %y, 3"]
    assert without_vector_promises("\n".join(lines)).splitlines() == [
        lines[0].replace(" nuw nsw", ""),
        lines[1],
    ]


def test_kernels_compile_for_sm90_once_and_again_only_where_the_cache_is_damaged(interpreter, tmp_path):
    kernels = one_kernel_of_each_function(interpreter.chip)
    binaries, failures = compile_kernels(kernels, 90, tmp_path, silent)
    assert (len(binaries), failures) == (13, {})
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
