"""Running a batch: on the GPU, or on ONNX Runtime's CPU provider."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import EncodeError
from onnxruntime.capi import onnxruntime_pybind11_state as status

from gpu.errors import InputError, ModelError
from gpu.graph.ir import Array
from gpu.runtime.loaded import LoadedModel


@dataclass(frozen=True)
class Work:
    """One caller's part of a batch. A runner fills the outputs, and sets those that are None."""

    inputs: Mapping[str, Array]
    outputs: dict[str, Array | None]
    rows: int | None


class Runner(Protocol):
    def run(self, batch: Sequence[Work]) -> None: ...


@dataclass(frozen=True)
class GpuRunner:
    model: LoadedModel

    def run(self, batch: Sequence[Work]) -> None:
        # Work without rows comes from a file with a fixed batch, which has that one program.
        rows = [work.rows or max(self.model.programs) for work in batch]
        outputs = [
            {name: array for name, array in work.outputs.items() if array is not None} for work in batch
        ]
        self.model.program_for(sum(rows)).run([work.inputs for work in batch], outputs, rows)


class CpuRunner:
    def __init__(self, model: onnx.ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Idle threads that spin would take the cores that decode the next request.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            serialised = model.SerializeToString()
        except (EncodeError, ValueError) as error:
            raise ModelError("it is over 2 GiB, which is the most that the CPU runner takes") from error
        try:
            self._session = onnxruntime.InferenceSession(serialised, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise ModelError(f"ONNX Runtime refuses it: {_brief(error)}") from error

    def run(self, batch: Sequence[Work]) -> None:
        first = batch[0]
        feeds = (
            {name: np.concatenate([work.inputs[name] for work in batch]) for name in first.inputs}
            if batch[1:]
            else first.inputs
        )
        names = list(dict.fromkeys(name for work in batch for name in work.outputs))
        try:
            results = dict(zip(names, self._session.run(names, feeds), strict=True))
        except (status.Fail, status.InvalidArgument, status.RuntimeException) as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
            raise InputError(f"the model cannot take {shapes}: {_brief(error)}") from error
        start = 0
        for work in batch:
            rows = ... if work.rows is None else slice(start, start := start + work.rows)
            for name, array in work.outputs.items():
                if array is None:
                    work.outputs[name] = results[name][rows]
                else:
                    array[...] = results[name][rows]


def _brief(error: Exception) -> str:
    """One line, without the status code and the C++ source location."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"/\S+\.(?:cc|h):\d+ (?:.*?\)(?: const)? )?", "", text)[:500]
