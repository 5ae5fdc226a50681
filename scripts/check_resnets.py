"""Compares the graphs built from safetensors, and their preprocessing, with transformers and timm.

Needs torch, torchvision, timm, transformers and scikit-image beside convserve. It needs no GPU.
"""

from pathlib import Path

import numpy as np
import onnxruntime
import skimage.data
import timm
import torch
import transformers

from gpu.graph.onnx_file import signature
from service.config.settings import Settings
from service.models.source import resolve_models
from service.tasks import images, preprocess


def theirs(repo):
    """Their preprocessing and their model."""
    if repo.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{repo}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
        return lambda image: transform(image)[None], model
    processor = transformers.AutoImageProcessor.from_pretrained(repo)
    model = transformers.ResNetForImageClassification.from_pretrained(repo).eval()
    return lambda image: processor(image, return_tensors="pt").pixel_values, lambda x: model(x).logits


def distance(ours, expected):
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def main():
    image = images.decode((Path(skimage.data.__file__).parent / "chelsea.png").read_bytes())
    for repo in ("microsoft/resnet-50", "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"):
        [source] = resolve_models([f"hf:{repo}"], Settings())
        model = source.read()
        x = preprocess.to_tensor(image, preprocess.image_input(signature(model)), source.image).copy()
        [logits] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"pixel_values": x})
        transform, network = theirs(repo)
        with torch.no_grad():
            graph_error = distance(logits, network(torch.from_numpy(x)).numpy())
        pixel_error = distance(x, transform(image).numpy())
        print(f"{repo}: relative L2 error of the logits {graph_error:.1e}, of the pixels {pixel_error:.1e}")
        assert graph_error < 1e-5
        assert pixel_error < 1e-2


if __name__ == "__main__":
    main()
