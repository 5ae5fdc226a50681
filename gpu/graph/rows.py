"""Whether a subgraph treats each row by itself, so that spare rows up to a bucket change no answer."""

from collections.abc import Collection, Sequence

from gpu.errors import InputError, ModelError
from gpu.graph.constants import FoldedGraph
from gpu.graph.importer import Importer
from gpu.graph.ir import InputShapes
from gpu.graph.onnx_file import TensorSpec
from gpu.graph.tensors import Tensor

# A prime that no layer is likely to have as a length.
_ROWS = 13
# These can move values from row to row, and still keep the number of rows.
_MIXING = {
    "Attention", "CumSum", "Einsum", "Gather", "GatherElements", "GatherND", "MeanVarianceNormalization",
    "Pad", "Resize", "Slice", "Trilu",
}  # fmt: skip


def has_independent_rows(
    body: FoldedGraph, specs: Sequence[TensorSpec], shapes: InputShapes, varying: Collection[str]
) -> bool:
    """Whether every tensor that comes from the `varying` inputs keeps their rows as its first axis alone."""
    trial = tuple(
        (_ROWS, *dims[1:]) if spec.name in varying else dims for spec, dims in zip(specs, shapes, strict=True)
    )
    importer, rowed = Importer(body), set(varying)
    try:
        importer.run(specs, trial)
    except (InputError, ModelError):
        return False
    values = importer.values
    for node in body.nodes:
        outputs = [values[name] for name in node.outputs if name]
        if not all(isinstance(y, Tensor) for y in outputs):
            # Shape arithmetic may pass the count of rows on as a length, but not as a number.
            if node.op_type in ("Cast", "CastLike", "Range"):
                return False
        elif not rowed.isdisjoint(node.reads):
            first = values[node.inputs[0]]
            rank = first.ndim if isinstance(first, Tensor) and node.inputs[0] in rowed else 0
            if node.op_type in _MIXING or (rank and node.attributes.get("axis", -1) % rank == 0):
                return False
            if not all(
                isinstance(y, Tensor) and y.shape[:1] == (_ROWS,) and _ROWS not in y.shape[1:]
                for y in outputs
            ):
                return False
            rowed.update(node.outputs)
    return rowed.issuperset(body.outputs)
