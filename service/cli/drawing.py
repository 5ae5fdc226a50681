"""Draws a result of the predict route on its image."""

import base64
import colorsys
import io
from collections.abc import Mapping
from typing import Any

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]
_MASK_OPACITY = 0.5
# The hues of classes step by the golden ratio, which keeps neighbours apart.
_HUE_STEP = 0.618034
# A keypoint with a lower score is taken to be hidden.
_MIN_KEYPOINT_SCORE = 0.5


def drawn(image: Image.Image, result: Mapping[str, Any]) -> Image.Image:
    """The upright RGB image with its boxes, masks, best class or text. An image result takes its place."""
    if "image" in result:
        return _from_png(result["image"])
    if "mask" in result:
        (classes := _from_png(result["mask"]).convert("L")).putpalette(
            [v for i in range(256) for v in _colour(i)]
        )
        return Image.blend(image, classes.convert("RGB"), _MASK_OPACITY)
    image, line_width = image.copy(), max(2, round(sum(image.size) / 600))
    for detection in reversed(result.get("detections", ())):
        _draw_detection(image, detection, line_width)
    for best in result.get("predictions", ())[:1]:
        _draw_label(image, _caption(best), (0, 0), _colour(best["index"]), line_width)
    if "text" in result:
        _draw_label(image, result["text"], (0, 0), _colour(0), line_width)
    return image


def _draw_detection(image: Image.Image, detection: Mapping[str, Any], line_width: int) -> None:
    colour, canvas = _colour(detection["index"]), ImageDraw.Draw(image)
    if "mask" in detection:
        image.paste(colour, mask=_from_png(detection["mask"]).convert("L").point(lambda v: v * _MASK_OPACITY))
    (left, right), (top, bottom) = sorted(detection["box"][::2]), sorted(detection["box"][1::2])
    canvas.rectangle((left, top, right, bottom), outline=colour, width=line_width)
    for x, y, *score in detection.get("keypoints", ()):
        if min(score, default=1) >= _MIN_KEYPOINT_SCORE:
            canvas.circle((x, y), 1.5 * line_width, colour, "white")
    _draw_label(image, _caption(detection), (left, top), colour, line_width)


def _draw_label(
    image: Image.Image, text: str, corner: tuple[float, float], colour: Colour, margin: int
) -> None:
    """Writes on a patch of colour whose lower left is at the corner, or as near as the image allows."""
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(7 * margin)
    width, height = (extent + 2 * margin for extent in canvas.textbbox((0, 0), text, font)[2:])
    left, top = max(0, min(corner[0], image.width - width)), max(0, corner[1] - height)
    canvas.rectangle((left, top, left + width, top + height), colour)
    canvas.text((left + margin, top), text, "black", font)


def _caption(scored: Mapping[str, Any]) -> str:
    return f"{scored['label'] or scored['index']} {scored['score']:.2f}"


def _colour(index: int) -> Colour:
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb((0.3 + index * _HUE_STEP) % 1, 0.7, 1))


def _from_png(text: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"])
