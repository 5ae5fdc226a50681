"""Well-known architectures with random weights, exported by either of PyTorch's exporters.

python -m tests.torch_models FOLDER [NAME ...]    # writes NAME.onnx and NAME-dynamo.onnx
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torchvision
from torch import nn
from torch.nn import functional


def unit(channels_in, channels_out, size=1, stride=1, activation=nn.SiLU):
    conv = nn.Conv2d(channels_in, channels_out, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out), activation())


class CrossStage(nn.Module):
    """Half of the channels go through the bottlenecks, and every stage's result is kept."""

    def __init__(self, channels_in, channels_out, depth, residual):
        super().__init__()
        half, self.residual = channels_out // 2, residual
        self.enter, self.leave = unit(channels_in, channels_out), unit((2 + depth) * half, channels_out)
        self.blocks = nn.ModuleList(
            nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x):
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Pyramid(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.enter, self.leave = unit(channels, channels // 2), unit(2 * channels, channels)

    def forward(self, x):
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """The layout and widths of YOLOv8n, with its box decoding: [N, 4 + 80, 8400] at 640×640."""

    def __init__(self):
        super().__init__()
        self.to_8 = nn.Sequential(
            unit(3, 16, 3, 2), unit(16, 32, 3, 2), CrossStage(32, 32, 1, True),
            unit(32, 64, 3, 2), CrossStage(64, 64, 2, True),
        )  # fmt: skip
        self.to_16 = nn.Sequential(unit(64, 128, 3, 2), CrossStage(128, 128, 2, True))
        self.to_32 = nn.Sequential(unit(128, 256, 3, 2), CrossStage(256, 256, 1, True), Pyramid(256))
        self.up_16, self.up_8 = CrossStage(384, 128, 1, False), CrossStage(192, 64, 1, False)
        self.halve_8, self.down_16 = unit(64, 64, 3, 2), CrossStage(192, 128, 1, False)
        self.halve_16, self.down_32 = unit(128, 128, 3, 2), CrossStage(384, 256, 1, False)
        self.boxes, self.classes = (
            nn.ModuleList(
                nn.Sequential(unit(c, width, 3), unit(width, width, 3), nn.Conv2d(width, width, 1))
                for c in (64, 128, 256)
            )
            for width in (64, 80)
        )
        self.expectation = nn.Conv2d(16, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(16.0).view(1, 16, 1, 1)
        centres = [torch.cartesian_prod(*[torch.arange(side) + 0.5] * 2).flip(1) for side in (80, 40, 20)]
        self.register_buffer("centres", torch.cat(centres).T[None].contiguous())
        self.register_buffer("strides", torch.cat([torch.full((1, s * s), 640 / s) for s in (80, 40, 20)], 1))

    def forward(self, x):
        p8 = self.to_8(x)
        p16 = self.to_16(p8)
        p32 = self.to_32(p16)
        p16 = self.up_16(torch.cat([functional.interpolate(p32, scale_factor=2), p16], 1))
        p8 = self.up_8(torch.cat([functional.interpolate(p16, scale_factor=2), p8], 1))
        p16 = self.down_16(torch.cat([self.halve_8(p8), p16], 1))
        p32 = self.down_32(torch.cat([self.halve_16(p16), p32], 1))
        rows = x.shape[0]
        levels = zip((p8, p16, p32), self.boxes, self.classes, strict=True)
        maps = [torch.cat([boxes(p), classes(p)], 1).view(rows, 144, -1) for p, boxes, classes in levels]
        bins, scores = torch.cat(maps, 2).split((64, 80), 1)
        sides = self.expectation(bins.view(rows, 4, 16, 8400).transpose(2, 1).softmax(1)).view(rows, 4, 8400)
        before, after = sides.chunk(2, 1)
        first, last = self.centres - before, self.centres + after
        return torch.cat(
            [torch.cat([(first + last) / 2, last - first], 1) * self.strides, scores.sigmoid()], 1
        )


def twice(channels_in, channels_out, activation=nn.ReLU):
    return nn.Sequential(
        unit(channels_in, channels_out, 3, 1, activation), unit(channels_out, channels_out, 3, 1, activation)
    )


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256, 512), classes=2, activation=nn.ReLU):
        super().__init__()
        block = partial(twice, activation=activation)
        self.down = nn.ModuleList(map(block, (3, *widths[:-1]), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * c, c, 2, 2) for c in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * c, c) for c in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)


class Keypoints(nn.Module):
    """SuperPoint's layout: scores at full size with their non-maxima zeroed, and unit descriptors."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            twice(1, 64), nn.MaxPool2d(2), twice(64, 64), nn.MaxPool2d(2),
            twice(64, 128), nn.MaxPool2d(2), twice(128, 128),
        )  # fmt: skip
        self.scores, self.descriptors = (
            nn.Sequential(unit(128, 256, 3, 1, nn.ReLU), nn.Conv2d(256, width, 1)) for width in (65, 256)
        )

    def forward(self, x):
        x = self.encoder(x)
        rows, _, height, width = x.shape
        scores = self.scores(x).softmax(1)[:, :-1].permute(0, 2, 3, 1).reshape(rows, height, width, 8, 8)
        scores = scores.permute(0, 1, 3, 2, 4).reshape(rows, 8 * height, 8 * width)
        peaks = functional.max_pool2d(scores[:, None], 9, 1, 4)[:, 0]
        return scores, peaks, functional.normalize(self.descriptors(x), dim=1)


class SpeakerEmbedder(nn.Module):
    """A ResNet-34 over [N, frames, 80], pooled to the mean and deviation over time."""

    def __init__(self):
        super().__init__()
        layers, channels = [unit(1, 32, 3, 1, nn.ReLU)], 32
        for width, depth in ((32, 3), (64, 4), (128, 6), (256, 3)):
            for _ in range(depth):
                projection = unit(channels, width, 1, 2, nn.Identity) if width != channels else None
                stride = 2 if projection else 1
                layers.append(torchvision.models.resnet.BasicBlock(channels, width, stride, projection))
                channels = width
        self.layers, self.embedding = nn.Sequential(*layers), nn.Linear(2 * 256 * 10, 256)

    def forward(self, features):
        x = self.layers(features.permute(0, 2, 1).unsqueeze(1))
        mean, deviation = x.mean(-1), torch.sqrt(x.var(-1) + 1e-7)
        return self.embedding(torch.cat([mean.flatten(1), deviation.flatten(1)], 1))


class Segmenter(nn.Module):
    def __init__(self, architecture="deeplabv3_resnet50"):
        super().__init__()
        self.model = torchvision.models.get_model(architecture, weights_backbone=None)

    def forward(self, x):
        return self.model(x)["out"]


# How to build each, one row's shape, and which of its axes beside the batch are dynamic.
MODELS = {
    "resnet18": (torchvision.models.resnet18, (3, 224, 224), ()),
    "resnet34": (torchvision.models.resnet34, (3, 224, 224), ()),
    "resnet50": (torchvision.models.resnet50, (3, 224, 224), ()),
    "efficientnet_b0": (torchvision.models.efficientnet_b0, (3, 224, 224), ()),
    "mobilenet_v2": (torchvision.models.mobilenet_v2, (3, 224, 224), ()),
    "mobilenet_v3_large": (torchvision.models.mobilenet_v3_large, (3, 224, 224), ()),
    "mobilenet_v3_small": (torchvision.models.mobilenet_v3_small, (3, 224, 224), ()),
    "resnext50": (torchvision.models.resnext50_32x4d, (3, 224, 224), ()),
    "deeplabv3": (Segmenter, (3, 256, 256), (2, 3)),
    "detector": (Detector, (3, 640, 640), ()),
    "unet": (UNet, (3, 128, 128), (2, 3)),
    "keypoints": (Keypoints, (1, 480, 640), ()),
    "speaker": (SpeakerEmbedder, (200, 80), (1,)),
}


def build(name):
    """BatchNorm gets the statistics of random inputs, which differ in contrast and brightness like pictures.
    With its gain below 1 and its bias above 0, a layer amplifies errors no more than a trained one."""
    make, row, _ = MODELS[name]
    torch.manual_seed(0)
    model = make()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.uniform_(module.weight, 0.3, 0.6)
            nn.init.uniform_(module.bias, 0.2, 0.6)
    model.eval()
    for module in model.modules():
        module.training = isinstance(module, nn.BatchNorm2d)
    with torch.no_grad():
        contrast, brightness = torch.linspace(0.25, 1.5, 4), torch.tensor([0.5, -0.5, 0.25, 0])
        model((torch.randn(*row, 4) * contrast + brightness).movedim(-1, 0).contiguous())
    return model.eval()


def export(name, folder, dynamo):
    _, row, dynamic = MODELS[name]
    path = Path(folder) / f"{name}{'-dynamo' if dynamo else ''}.onnx"
    if dynamo:
        options = {"dynamic_shapes": (dict.fromkeys((0, *dynamic), torch.export.Dim.DYNAMIC),)}
    else:
        options = {
            "dynamic_axes": {"x": {axis: f"axis{axis}" for axis in (0, *dynamic)}},
            "opset_version": 17,
        }
    with warnings.catch_warnings(action="ignore"):
        example = (torch.randn(2, *row),)
        torch.onnx.export(
            build(name), example, path, input_names=["x"], dynamo=dynamo, verbose=False, **options
        )
    return path


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for model_name in sys.argv[2:] or MODELS:
        for use_dynamo in (False, True):
            print(export(model_name, sys.argv[1], use_dynamo))
