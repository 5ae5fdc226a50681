"""Exports the smallest member of every convolutional family in timm and torchvision, and a 3-D U-Net.

Usage: python -m scripts.families FOLDER [NAME ...]. It needs PyTorch, torchvision and timm. The weights are
random, with settled BatchNorm statistics. `scripts.check_families` plans and runs the files.
"""

import json
import multiprocessing
import os
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

# A member's `library` is one of these, which is also the start of its file's name.
TIMM, TORCHVISION, OWN = "timm", "torchvision", "own"
# Building these takes long, and a family that has any other member has a smaller one.
_LARGE = re.compile(r"base|medium|large|huge|giant|gigantic|enormous|x+l|so\d+m|_\d+b|101|152|200|269")
_VOLUME = (3, 16, 112, 112)
_ROWS = {"video.mvit": (3, 16, 224, 224), "video.s3d": (3, 16, 224, 224), "optical_flow.raft": (3, 128, 160)}


class UNet3d(nn.Module):
    """A 3-D U-Net with a transposed convolution at one level and trilinear upsampling at the other."""

    def __init__(self):
        super().__init__()

        def block(before, after, norm):
            first, second = nn.Conv3d(before, after, 3, padding=1), nn.Conv3d(after, after, 3, padding=1)
            return nn.Sequential(first, norm(after), nn.LeakyReLU(), second, norm(after), nn.LeakyReLU())

        self.top, self.middle = block(1, 16, nn.InstanceNorm3d), block(16, 32, nn.BatchNorm3d)
        self.bottom, self.up = block(32, 64, partial(nn.GroupNorm, 8)), nn.ConvTranspose3d(64, 32, 2, 2)
        self.middle_up, self.top_up = block(64, 32, nn.BatchNorm3d), block(48, 16, nn.InstanceNorm3d)
        self.head = nn.Conv3d(16, 3, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(nn.functional.max_pool3d(top, 2))
        x = self.middle_up(torch.cat([middle, self.up(self.bottom(nn.functional.avg_pool3d(middle, 2)))], 1))
        x = nn.functional.interpolate(x, scale_factor=2, mode="trilinear")
        return self.head(self.top_up(torch.cat([top, x], 1)))


class LastFlow(nn.Module):
    def __init__(self, raft):
        super().__init__()
        self.raft = raft

    def forward(self, first, second):
        return self.raft(first, second)[-1]


def create(library, family, name):
    """A model, and one row of each of its inputs."""
    if library == OWN:
        return UNet3d(), [(1, 32, 48, 48)]
    if library == TIMM:
        model = timm.create_model(name, exportable=True)
        return model, [tuple(model.pretrained_cfg["input_size"])]
    task, options = family.partition(".")[0], {}
    if task in ("detection", "segmentation"):
        options["weights_backbone"] = None
    if task == "detection" and "ssd" not in family:
        # Random weights give low scores, and nothing would reach the heads after the thresholds.
        options |= {"min_size": 320, "max_size": 320, "box_score_thresh": 0.0, "score_thresh": 0.0}
    if family in ("googlenet", "inception"):
        options |= {"init_weights": False, "aux_logits": False}
    model = torchvision.models.get_model(name, **options)
    side = 299 if family == "inception" else 320 if task == "detection" else 224
    row = _ROWS.get(family, _VOLUME if task == "video" else (3, side, side))
    return (LastFlow(model), [row, row]) if task == "optical_flow" else (model, [row])


def timm_member(family):
    """The family's smallest model that has a convolution beyond the patch embeddings, if there is one."""
    found = []
    names = [name for name in timm.list_models(module=family) if not name.startswith("test_")]
    for name in [name for name in names if not _LARGE.search(name)] or names:
        try:
            with torch.device("meta"):
                model = timm.create_model(name)
        except (NotImplementedError, RuntimeError):  # it computes with values as it is built
            model = timm.create_model(name)
        layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
        if any(layer.kernel_size > layer.stride for layer in layers):
            found.append((sum(weight.numel() for weight in model.parameters()), name))
    return (TIMM, family, min(found)[1]) if found else None


def members(pool):
    """The library, the family and the name of each model. Quantised ones are left out."""
    smallest = {}
    for name in torchvision.models.list_models():
        family = torchvision.models.get_model_builder(name).__module__.removeprefix("torchvision.models.")
        size = torchvision.models.get_model_weights(name).DEFAULT.meta["num_params"]
        if not family.startswith("quantization"):
            smallest[family] = min(smallest.get(family, (size, name)), (size, name))
    listed = [(TORCHVISION, family, name) for family, (_, name) in smallest.items()]
    return [*listed, *filter(None, pool.map(timm_member, timm.list_modules())), (OWN, "unet", "unet3d")]


def settle(model, rows):
    """Gives every branch a say, as training would, and sets BatchNorm's statistics from one batch."""
    norms = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    for layer in norms:
        layer.momentum = None
        if layer.affine:
            nn.init.uniform_(layer.weight, 0.3, 0.6)
            nn.init.uniform_(layer.bias, 0.2, 0.6)
    for name, weight in model.named_parameters():
        if not name.endswith("bias") and weight.abs().max() < 1e-4:
            nn.init.normal_(weight, std=0.1 if weight.ndim < 2 else weight[0].numel() ** -0.5)
    model.eval()
    for layer in norms:
        layer.training = True
    contrast, brightness = torch.linspace(0.25, 1.5, 4), torch.tensor([0.25, -0.25, 0.5, 0])
    if norms:
        model(*((torch.rand(*row, 4) * contrast + brightness).movedim(-1, 0).contiguous() for row in rows))
    return model.eval()


def export(folder, member):
    library, family, name = member
    if (path := folder / f"{library}-{family}-{name}.onnx").exists():
        return f"{path.name} is there"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.backends.mha.set_fastpath_enabled(False)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model, rows = create(*member)
        names, is_batched = ["x", "x2"][: len(rows)], not family.startswith("detection")
        example = tuple(torch.rand(1 + is_batched, *row) for row in rows)
        save = partial(torch.onnx.export, settle(model, rows), example, path, input_names=names)
        try:
            axes = {name: {0: "batch"} for name in names if is_batched}
            save(dynamo=False, opset_version=18, dynamic_axes=axes)
        except Exception:  # each exporter lacks operators that the other has
            try:
                axes = [{0: torch.export.Dim.AUTO}] * len(rows)
                save(dynamo=True, verbose=False, external_data=False, dynamic_shapes=axes)
            except Exception as error:
                return f"{path.name} cannot be exported: {str(error)[:200]}"
    return path.name


def main(folder, *wanted):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        if not (index := folder / "members.json").exists():
            index.write_text(json.dumps(members(pool)))
        chosen = [member for member in json.loads(index.read_text()) if not wanted or member[2] in wanted]
        for line in pool.map(partial(export, folder), chosen):
            print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
