"""Builds an ONNX graph for a transformers or timm ResNet, from its config.json and its safetensors."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors import SafetensorError
from safetensors.numpy import load_file

from gpu.errors import ModelError
from gpu.graph.onnx_file import refuse_lfs_pointer
from gpu.graph.tensors import Array
from service.config.text_files import read_json_object

WEIGHTS_FILE = "model.safetensors"
INPUT, OUTPUT = "pixel_values", "logits"
# Other timm ResNets have the same tensor names and a different graph, so they are known by name.
_TIMM_DEPTHS = {
    "18": (2, 2, 2, 2), "26": (2, 2, 2, 2), "34": (3, 4, 6, 3), "50": (3, 4, 6, 3),
    "101": (3, 4, 23, 3), "152": (3, 8, 36, 3), "200": (3, 24, 36, 3),
}  # fmt: skip
_TIMM_NAME = re.compile(rf"(?:wide_)?resnet({'|'.join(_TIMM_DEPTHS)})(?:_2)?")

# The name of a convolution, the name of its BatchNorm, and its stride.
_Layer = tuple[str, str, int]


def is_resnet(config: dict[str, Any]) -> bool:
    """Whether a config.json describes a ResNet that can be built here."""
    return config.get("model_type") == "resnet" or bool(_TIMM_NAME.fullmatch(str(config.get("architecture"))))


def build_resnet(folder: Path, image_size: tuple[int, int]) -> onnx.ModelProto:
    """Builds the model in a folder. Raises ModelError unless the weights match the config exactly."""
    config, path = read_json_object(folder / "config.json"), folder / WEIGHTS_FILE
    try:
        refuse_lfs_pointer(path)
        builder = _ResNetBuilder(load_file(path))
    except (OSError, SafetensorError, TypeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    try:
        (_transformers if config.get("model_type") == "resnet" else _timm)(builder, config)
    except KeyError as error:
        raise ModelError(f"{folder} is not the ResNet that its config.json describes: no {error}") from error
    if unused := [name for name in builder.unused if not name.endswith("num_batches_tracked")]:
        raise ModelError(
            f"{folder} is not the ResNet that its config.json describes: {unused[0]!r} is left over"
        )
    return builder.model(image_size)


def _transformers(builder: "_ResNetBuilder", config: dict[str, Any]) -> None:
    if config.get("hidden_act", "relu") != "relu":
        raise ModelError(
            f"only ResNets with ReLU are built, not {config['hidden_act']}; export this one to ONNX"
        )

    def layer(name: str, stride: int) -> _Layer:
        return f"{name}.convolution", f"{name}.normalization", stride

    x = builder.stem(layer("resnet.embedder.embedder", 2))
    for stage, depth in enumerate(config["depths"]):
        for index in range(depth):
            stride = 2 if index == 0 and (stage > 0 or config.get("downsample_in_first_stage")) else 1
            if config.get("layer_type", "bottleneck") == "basic":
                strides = [stride, 1]
            else:
                strides = [stride, 1, 1] if config.get("downsample_in_bottleneck") else [1, stride, 1]
            block = f"resnet.encoder.stages.{stage}.layers.{index}"
            layers = [layer(f"{block}.layer.{i}", step) for i, step in enumerate(strides)]
            x = builder.block(x, layers, layer(f"{block}.shortcut", stride))
    builder.head(x, "classifier.1")


def _timm(builder: "_ResNetBuilder", config: dict[str, Any]) -> None:
    name = _TIMM_NAME.fullmatch(str(config["architecture"]))
    if not name or config.get("model_args") or config.get("global_pool", "avg") != "avg":
        raise ModelError("this timm model is not a plain ResNet; export it to ONNX")
    x = builder.stem(("conv1", "bn1", 2))
    for stage, depth in enumerate(_TIMM_DEPTHS[name[1]], 1):
        for index in range(depth):
            stride = 2 if index == 0 and stage > 1 else 1
            strides = [stride, 1] if name[1] in ("18", "34") else [1, stride, 1]
            block = f"layer{stage}.{index}"
            layers = [(f"{block}.conv{i}", f"{block}.bn{i}", step) for i, step in enumerate(strides, 1)]
            x = builder.block(x, layers, (f"{block}.downsample.0", f"{block}.downsample.1", stride))
    builder.head(x, "fc")


class _ResNetBuilder:
    """Collects a ResNet's nodes, and tracks which of its weights are still `unused`."""

    def __init__(self, tensors: dict[str, Array]) -> None:
        self.unused = tensors
        self._used: dict[str, Array] = {}
        self._nodes: list[onnx.NodeProto] = []

    def stem(self, layer: _Layer) -> str:
        x = self._node("Relu", f"{layer[0]}.relu", [self._convolution(INPUT, layer)])
        return self._node("MaxPool", "maxpool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def block(self, x: str, layers: Sequence[_Layer], projection: _Layer) -> str:
        y = x
        for layer in layers[:-1]:
            y = self._node("Relu", f"{layer[0]}.relu", [self._convolution(y, layer)])
        y = self._convolution(y, layers[-1])
        shortcut = self._convolution(x, projection) if f"{projection[0]}.weight" in self.unused else x
        return self._node("Relu", f"{y}.relu", [self._node("Add", f"{y}.add", [y, shortcut])])

    def head(self, x: str, name: str) -> None:
        features = self._node("Flatten", "flatten", [self._node("GlobalAveragePool", "avgpool", [x])])
        weights = self._take(name, "weight", "bias")
        self._nodes.append(helper.make_node("Gemm", [features, *weights], [OUTPUT], name, transB=1))

    def model(self, image_size: tuple[int, int]) -> onnx.ModelProto:
        first, *_, last = self._used.values()
        graph = helper.make_graph(
            self._nodes,
            "resnet",
            [
                helper.make_tensor_value_info(
                    INPUT, onnx.TensorProto.FLOAT, ["batch", first.shape[1], *image_size]
                )
            ],
            [helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, ["batch", len(last)])],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        for name, values in self._used.items():
            model.graph.initializer.append(
                numpy_helper.from_array(values.astype(np.float32, copy=False), name)
            )
        return model

    def _convolution(self, x: str, layer: _Layer) -> str:
        conv, norm, stride = layer
        [weight] = self._take(conv, "weight")
        pads = [self._used[weight].shape[-1] // 2] * 4
        y = self._node("Conv", conv, [x, weight], strides=[stride] * 2, pads=pads)
        statistics = self._take(norm, "weight", "bias", "running_mean", "running_var")
        return self._node("BatchNormalization", norm, [y, *statistics], epsilon=1e-5)

    def _take(self, module: str, *parameters: str) -> list[str]:
        names = [f"{module}.{parameter}" for parameter in parameters]
        self._used.update((name, self.unused.pop(name)) for name in names)
        return names

    def _node(self, op_type: str, name: str, inputs: Sequence[str], **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name
