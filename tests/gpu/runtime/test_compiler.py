"""Compiling for Hopper needs no GPU."""

from gpu.graph.network import build_network
from gpu.kernels.precision import Precision
from gpu.plan.planner import choose, lower_network
from gpu.progress import silent
from gpu.runtime.compiler import compile_kernels
from tests.onnx_models import Builder


def kernels_of_every_kind():
    b = Builder()
    x = b.MaxPool(b.Relu(b.norm(b.input(1, 16, 8, 8), 16)), kernel_shape=[2, 2])
    model = b.model(b.Softmax(b.Flatten(b.GlobalAveragePool(b.Relu(b.conv(x, 16, 16))))))
    [tasks] = lower_network(build_network(model, [1]), Precision.BF16).values()
    return [choose(task.problem, lambda problem: (), 0).launch.kernel for task in tasks]


def test_kernels_compile_for_sm90_once_and_again_only_where_the_cache_is_damaged(tmp_path):
    kernels = kernels_of_every_kind()
    binaries = compile_kernels(kernels, 90, tmp_path, silent)
    assert len(binaries) == 7
    assert all(binary.cubin.startswith(b"\x7fELF") for binary in binaries.values())

    damaged = next((tmp_path / "kernels").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-10])
    totals = set()
    again = compile_kernels(kernels, 90, tmp_path, lambda stage, done, total: totals.add(total))
    assert totals == {1}
    assert again.keys() == binaries.keys()
