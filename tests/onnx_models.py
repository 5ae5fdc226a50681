"""Small ONNX models with random weights, and ONNX Runtime as their reference."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Builder:
    """`b.Relu(x)` adds a node and returns its output's name. An array as an input becomes a weight."""

    def __init__(self, dtype="float32", opset=17, seed=0):
        self.dtype, self.opset, self.random = np.dtype(dtype), opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.weights = [], [], []

    def __getattr__(self, op_type):
        def add(*inputs, name=None, outputs=1, **attributes):
            name = name or f"{op_type.lower()}{len(self.nodes)}"
            names = [value if isinstance(value, str) else self.weight(value) for value in inputs]
            results = [name] if outputs == 1 else [f"{name}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
            return name if outputs == 1 else results

        return add

    def input(self, *dims, name="x", dtype=None):
        self.inputs.append(helper.make_tensor_value_info(name, self._type(dtype), dims))
        return name

    def weight(self, values):
        values = np.asarray(values)
        values = values.astype(self.dtype) if values.dtype.kind == "f" else values
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *dims):
        return self.random.standard_normal(dims)

    def conv(self, x, channels_in, channels_out, size=3, stride=1, **attributes):
        weight = self.normal(channels_out, channels_in, size, size) / np.sqrt(channels_in * size * size)
        return self.Conv(x, weight, strides=[stride] * 2, pads=[size // 2] * 4, **attributes)

    def norm(self, x, channels):
        scale, variance = self.random.uniform(0.5, 1.5, (2, channels))
        return self.BatchNormalization(
            x, scale, self.normal(channels) / 4, self.normal(channels) / 4, variance
        )

    def model(self, *outputs, dtype=None):
        """`dtype` is one for all the outputs, or a list."""
        dtypes = dtype if isinstance(dtype, list) else [dtype] * len(outputs)
        values = [
            helper.make_tensor_value_info(n, self._type(t), None)
            for n, t in zip(outputs, dtypes, strict=True)
        ]
        graph = helper.make_graph(self.nodes, "test", self.inputs, values, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)

    def _type(self, dtype):
        return helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))


def residual_network(batch="N", size=16, width=16, classes=10, softmax=False, seed=0):
    """A stem, a bottleneck with a projection, a basic block, and a classifier: "x" to "y"."""
    b = Builder(seed=seed)
    x = b.Relu(b.norm(b.conv(b.input(batch, 3, size, size), 3, width, 7, 2, name="stem"), width))
    x = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    wide = 2 * width
    shortcut = b.norm(b.conv(x, width, wide, 1, 2, name="projection"), wide)
    y = b.Relu(b.norm(b.conv(x, width, width, 1, name="reduce"), width))
    y = b.Relu(b.norm(b.conv(y, width, width, 3, 2, name="middle"), width))
    x = b.Relu(b.Add(shortcut, b.norm(b.conv(y, width, wide, 1, name="expand"), wide)))
    y = b.Relu(b.norm(b.conv(x, wide, wide, name="first"), wide))
    x = b.Relu(b.Add(b.norm(b.conv(y, wide, wide, name="second"), wide), x))
    x = b.Flatten(b.GlobalAveragePool(x))
    x = b.Gemm(x, b.normal(classes, wide) / np.sqrt(wide), b.normal(classes), transB=1, name="classifier")
    return b.model(b.Softmax(x, name="y") if softmax else b.Identity(x, name="y"))


def bottlenecks():
    """The shape of ResNet-50 in small, with a place for each fusion across layers."""
    b = Builder()
    x = b.Relu(b.norm(b.conv(b.input("N", 3, 20, 24), 3, 16, 7, 2, name="stem"), 16))
    x = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block, channels in enumerate([16, 64]):
        y = b.Relu(b.norm(b.conv(x, channels, 16, 1, name=f"reduce{block}"), 16))
        y = b.Relu(b.norm(b.conv(y, 16, 16, name=f"middle{block}"), 16))
        y = b.norm(b.conv(y, 16, 64, 1, name=f"expand{block}"), 64)
        x = b.Relu(b.Add(y, x if block else b.norm(b.conv(x, 16, 64, 1, name="projection"), 64)))
    return b.model(
        b.Identity(
            b.MatMul(b.Flatten(b.GlobalAveragePool(x)), b.normal(64, 10) / 8, name="classifier"), name="y"
        )
    )


def mobile_network(height=6, width=5):
    """An inverted residual block with squeeze-excite."""
    b = Builder()
    x = b.HardSwish(b.conv(b.input("N", 3, height, width), 3, 8, name="stem"))
    y = b.Clip(b.norm(b.conv(x, 8, 24, 1, name="expand"), 24), np.array(0.0), np.array(6.0))
    y = b.Conv(y, b.normal(24, 1, 3, 3) / 3, group=24, pads=[1] * 4, name="depthwise")
    y = b.Mul(y, b.Sigmoid(y))
    gate = b.conv(b.Relu(b.conv(b.GlobalAveragePool(y), 24, 6, 1, name="squeeze")), 6, 24, 1, name="excite")
    return b.model(b.Add(x, b.conv(b.Mul(b.HardSigmoid(gate), y), 24, 8, 1, name="project"), name="y"))


def cross_stage_network():
    """Half of the channels go through a residual block, and all the parts are joined again."""
    b = Builder()
    left, right = b.Split(b.Relu(b.conv(b.input("N", 3, 5, 4), 3, 16)), axis=1, outputs=2)
    y = b.conv(right, 8, 8)
    y = b.Add(right, b.Mul(y, b.Sigmoid(y)))
    pooled = b.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4)
    return b.model(b.conv(b.Concat(left, right, y, pooled, axis=1), 32, 8, 1, name="y"))


def skip_network():
    """Of any size whose height and width are even: "x", [N, 3, H, W], to "y", [N, 2, H, W]."""
    b = Builder()
    skip = b.Relu(b.conv(b.input("N", 3, "H", "W"), 3, 8, name="down"))
    low = b.conv(b.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2]), 8, 8, name="low")
    high = b.Resize(low, "", np.array([1.0, 1, 2, 2]), mode="linear")
    return b.model(b.conv(b.Concat(skip, high, axis=1, name="join"), 16, 2, 1, name="y"))


def recurrent_network():
    """A convolution, an LSTM, and another convolution: "x", [N, 4, T], to "y", [N, 3, T]."""
    b = Builder()
    x = b.Transpose(
        b.Relu(b.Conv(b.input("N", 4, "T"), b.normal(6, 4, 3), pads=[1, 1], name="before")), perm=[2, 0, 1]
    )
    x = b.LSTM(x, b.normal(1, 20, 6) / 4, b.normal(1, 20, 5) / 4, hidden_size=5, name="lstm")
    x = b.Transpose(b.Squeeze(x, np.array([1])), perm=[1, 2, 0])
    return b.model(b.Conv(x, b.normal(3, 5, 1), name="y"))


def two_way_network():
    """Inputs "a" and "b"; outputs "sum", [N, 8, 6, 6], and "mean", [N, 8]."""
    b = Builder()
    left = b.conv(b.input("N", 3, 6, 6, name="a"), 3, 8)
    total = b.Add(left, b.input("N", 8, 6, 6, name="b"), name="sum")
    return b.model(total, b.ReduceMean(b.Relu(total), axes=[2, 3], keepdims=0, name="mean"))


def perceptron(widths=(1024, 2048, 2048, 2048, 512), seed=0):
    """By default 23 MB in 16 bits, all of which each request reads once: "x" to "y"."""
    b = Builder(seed=seed)
    x = b.input("N", widths[0])
    for before, after in itertools.pairwise(widths):
        x = b.Relu(b.Gemm(x, b.normal(after, before) * np.sqrt(2 / before), b.normal(after) / 8, transB=1))
    return b.model(b.Identity(x, name="y"))


def save(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def random_inputs(model, batch=2, seed=1):
    random, inputs = np.random.default_rng(seed), {}
    for value in model.graph.input:
        declared = value.type.tensor_type
        dims = [dim.dim_value or batch for dim in declared.shape.dim]
        inputs[value.name] = random.standard_normal(dims).astype(
            helper.tensor_dtype_to_np_dtype(declared.elem_type)
        )
    return inputs


def reference(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def relative_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)


def quantize(model, path, samples, **options):
    """Writes the model as ONNX Runtime's static quantizer does."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(save(model, Path(folder, "float.onnx")), path, Reader(), **options)
    return path


def quantized(model, folder, **options):
    """The model quantised on random inputs, which is also written to int8.onnx."""
    samples = [random_inputs(model, 1, seed) for seed in range(4)]
    return onnx.load(quantize(model, folder / "int8.onnx", samples, **options))
