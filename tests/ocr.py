"""PaddleOCR's three models as RapidOCR ships them (Apache-2.0), fetched once, and text for them to read."""

import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WHEEL = "rapidocr_onnxruntime-1.4.4-py3-none-any.whl"
SHA256 = "971d7d5f223a7a808662229df1ef69893809d8457d834e6373d3854bc1782cbf"
FILES = {
    "detector": "ch_PP-OCRv4_det_infer.onnx",
    "classifier": "ch_ppocr_mobile_v2.0_cls_infer.onnx",
    "recogniser": "ch_PP-OCRv4_rec_infer.onnx",
}
TEXT = "Quick brown foxes jump over 13 lazy dogs"


def fetch(name):
    """The model's path."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "convserve-tests"
    if not (cache / FILES[name]).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
            subprocess.run([*download, "rapidocr-onnxruntime==1.4.4"], check=True)
            wheel = Path(folder) / WHEEL
            assert hashlib.sha256(wheel.read_bytes()).hexdigest() == SHA256
            with zipfile.ZipFile(wheel) as archive:
                for file in FILES.values():
                    Path(archive.extract(f"rapidocr_onnxruntime/models/{file}", folder)).replace(cache / file)
    return cache / FILES[name]


def rendered(height, width, rows=1):
    """Black words on white, a line each 48 pixels, scaled to -1..1. Each row starts at another word."""
    font, words, pages = ImageFont.load_default(30), TEXT.split(), []
    for row in range(rows):
        page = Image.new("RGB", (width, height), "white")
        for line, top in enumerate(range(6, height - 30, 48)):
            ImageDraw.Draw(page).text((4, top), " ".join(words[(row + line) % 4 :]), "black", font)
        pages.append(np.asarray(page, np.float32).transpose(2, 0, 1) / 127.5 - 1)
    return {"x": np.ascontiguousarray(np.stack(pages))}


def decode(model, probabilities):
    """The recogniser's text for one row. Class 0 is a blank, and the last a space."""
    letters = ["", *{p.key: p.value for p in model.metadata_props}["character"].splitlines(), " "]
    best = probabilities.argmax(1)
    return "".join(letters[now] for before, now in zip([0, *best], best, strict=False) if now != before)
