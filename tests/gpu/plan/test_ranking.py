"""The rules for picking from a ranking, given facts. What cuDNN really reports is in test_cudnn_engines."""

from dataclasses import dataclass

import pytest

from gpu.errors import DeviceError
from gpu.graph.ir import Shape, Window
from gpu.kernels.launch import Chip
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem
from gpu.plan import heuristic
from gpu.plan.limits import Limits


@dataclass
class Facts:
    algorithm: str
    notes: tuple = ()
    workspace: int | None = 0
    nan: bool = True

    def has_any_note(self, notes):
        return bool(set(notes) & set(self.notes))

    def workspace_bytes(self):
        if self.workspace is None:
            raise DeviceError("no kernel for this shape")
        return self.workspace

    def keeps_nan(self):
        return self.nan


def choose(engines, precision="tf32", activation="relu", deny=()):
    """On a GPU that the heuristic has no rules for, cuDNN's ranking decides."""
    problem = ConvProblem(Precision(precision), Shape(1, 8, 4, 4), 8, Window(), activation=activation)
    return heuristic.choose(problem, Chip(80, 108, 163 << 10), lambda problem: engines, Limits(100, deny))


def test_the_first_acceptable_engine_wins_and_each_loser_has_its_reason():
    choice = choose(
        [
            Facts("a", ("FFT",)),
            Facts("b", ("NONDETERMINISTIC",)),
            Facts("c", ("TENSOR_CORE", "DOWN_CONVERT_INPUTS")),
            Facts("d", ("REDUCED_PRECISION_REDUCTION",)),
            Facts("e", workspace=None),
            Facts("f", workspace=101),
            Facts("g", nan=False),
            Facts("h", ("TENSOR_CORE",), workspace=100),
            Facts("i"),
        ]
    )
    assert (choice.provider, choice.algorithm, choice.math, choice.workspace_bytes) == (
        "cudnn",
        "h",
        "tf32",
        100,
    )
    assert [ranked.rejected for ranked in choice.ranking[:9]] == [
        "fft", "nondeterministic", "narrows_inputs", "narrow_accumulator", "unsupported", "workspace",
        "drops_nan", None, None,
    ]  # fmt: skip


def test_fp32_takes_no_tensor_core():
    choice = choose([Facts("fast", ("TENSOR_CORE",)), Facts("exact")], "fp32")
    assert (choice.algorithm, choice.ranking[0].rejected) == ("exact", "uses_tf32")


def test_an_engine_without_tensor_cores_is_reported_as_fp32_under_tf32():
    assert choose([Facts("exact")]).math == "fp32"


def test_nan_is_no_concern_without_an_activation():
    assert choose([Facts("a", nan=False)], activation="none").algorithm == "a"


@pytest.mark.parametrize("engines", [[], [Facts("a", workspace=101)]])
def test_the_fallback_is_triton_with_no_workspace(engines):
    choice = choose(engines)
    assert (choice.provider, choice.workspace_bytes) == ("triton", 0)


def test_a_denied_engine_yields_to_the_next_and_nothing_may_be_left():
    choice = choose([Facts("eng1_k2=3"), Facts("eng2")], deny=("eng1_*",))
    assert (choice.algorithm, choice.ranking[0].rejected) == ("eng2", "denied")
    assert choose([Facts("eng2")], deny=("*",)) is None
