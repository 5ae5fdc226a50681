"""The networks of `scripts.bench_networks`, of ten kinds. It needs PyTorch, torchvision and timm."""

from functools import partial

import timm
import torch
import torchvision
from torch import nn
from torch.nn.functional import leaky_relu

from scripts.families import settle
from tests.torch_models import Segmenter, UNet


class DenseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv2d(64 + 32 * i, 32 if i < 4 else 64, 3, padding=1) for i in range(5)
        )

    def forward(self, x):
        parts = [x]
        for layer in self.layers[:-1]:
            parts.append(leaky_relu(layer(torch.cat(parts, 1)), 0.2))
        return self.layers[-1](torch.cat(parts, 1)) * 0.2 + x


def upscaler():
    """An ESRGAN-style ×4 upscaler of six dense blocks."""
    doublings = [
        nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2))
        for _ in range(2)
    ]
    blocks = [DenseBlock() for _ in range(6)]
    return nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *blocks, *doublings, nn.Conv2d(64, 3, 3, padding=1))


class VocoderStage(nn.Module):
    def __init__(self, channels, rate):
        super().__init__()
        half = channels // 2
        self.widen = nn.ConvTranspose1d(channels, half, 2 * rate, rate, rate // 2)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LeakyReLU(0.1), nn.Conv1d(half, half, size, padding=size // 2 * 3, dilation=3),
                nn.LeakyReLU(0.1), nn.Conv1d(half, half, size, padding=size // 2),
            )
            for size in (3, 7, 11)
        )  # fmt: skip

    def forward(self, x):
        x = self.widen(leaky_relu(x, 0.1))
        first, second, third = (x + block(x) for block in self.blocks)
        return (first + second + third) / 3


def vocoder():
    """A HiFi-GAN-style vocoder."""
    stages = [VocoderStage(512 >> index, rate) for index, rate in enumerate((8, 8, 2, 2))]
    ending = nn.LeakyReLU(0.1), nn.Conv1d(32, 1, 7, padding=3), nn.Tanh()
    return nn.Sequential(nn.Conv1d(80, 512, 7, padding=3), *stages, *ending)


def _timm(name, side=224):
    return partial(timm.create_model, name), (3, side, side), 32


# How to make each, one row's shape, and its large batch.
NETWORKS = {
    "resnet50": (torchvision.models.resnet50, (3, 224, 224), 32),
    "regnety_016": _timm("regnety_016"),
    "convnext_tiny": _timm("convnext_tiny"),
    "mobilevit_s": _timm("mobilevit_s", 256),
    "inception_v3": _timm("inception_v3", 299),
    "densenet121": _timm("densenet121"),
    "upscaler": (upscaler, (3, 128, 128), 8),
    "unet": (partial(UNet, (64, 128, 256, 512), 4, nn.LeakyReLU), (3, 512, 512), 8),
    "vocoder": (vocoder, (80, 400), 8),
    "fcn_resnet50": (partial(Segmenter, "fcn_resnet50"), (3, 512, 512), 8),
}


def export(name, folder):
    """Writes NAME.onnx, and the same weights as NAME.pt."""
    make, row, _ = NETWORKS[name]
    torch.manual_seed(0)
    with torch.no_grad():
        model = settle(make(), [row])
        torch.save(model.state_dict(), folder / f"{name}.pt")
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 17}
        torch.onnx.export(model, (torch.rand(1, *row),), folder / f"{name}.onnx", dynamo=False, **options)


def restore(name, folder):
    """The original module of an exported network."""
    model = NETWORKS[name][0]()
    model.load_state_dict(torch.load(folder / f"{name}.pt"))
    return model
