"""Image to image: an upscaler's, a denoiser's or a style transfer's output, as a PNG."""

import numpy as np

from gpu.graph.tensors import Array
from service.models.description import ModelDescription
from service.tasks.activations import finite
from service.tasks.geometry import Geometry
from service.tasks.png import png_text
from service.tasks.preprocess import image_input
from service.tasks.resizing import strips
from service.tasks.task import Outputs, PredictTask, Query, Result


class Image(PredictTask):
    """The output is taken to be normalised like the input, unless the settings have an `output_range`. The
    part that comes from the input's padding is cut off."""

    png_key = "image"

    def __init__(self, model: ModelDescription) -> None:
        super().__init__(model)
        self.outputs = (name := self.output_named("reconstruction"),)
        shape = model.shape(name)
        if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
            raise self.misfit("an image of [N, C, H, W] or [N, H, W, C], with one channel or three")
        self._is_planar = shape[1] in (1, 3)

    @staticmethod
    def is_declared(model: ModelDescription) -> bool:
        return model.metadata.architecture.endswith("ForImageSuperResolution")

    @staticmethod
    def is_implied(model: ModelDescription) -> bool:
        shape = model.lone_shape
        return len(shape) == 4 and shape[3 if image_input(model.signature).channels_last else 1] == 3

    def result(self, outputs: Outputs, geometry: Geometry, query: Query) -> Result:
        values = outputs[self.outputs[0]][0]
        values = values if self._is_planar else values.transpose(2, 0, 1)
        rows, columns = (
            slice(axis.window.start * length // axis.size, -(-axis.window.stop * length // axis.size))
            for axis, length in zip(geometry, values.shape[1:], strict=True)
        )
        channels, height, width = (values := values[:, rows, columns]).shape
        factor, shift = (
            np.resize(each, (channels, 1, 1)).astype(np.float32) for each in self._to_levels(values)
        )
        pixels = np.empty((height, width, channels), np.uint8)
        planes = pixels.transpose(2, 0, 1)[:: -1 if self.model.image.channel_order == "bgr" else 1]
        for top, bottom in strips(width, height):
            planes[:, top:bottom] = np.rint(finite(values[:, top:bottom]) * factor + shift).clip(0, 255)
        return {"image": png_text(pixels[..., 0] if channels == 1 else pixels)}

    def _to_levels(self, values: Array) -> tuple[Array, Array]:
        """The factor and the shift that make levels of 0 to 255."""
        settings = self.model.image
        if settings.output_range:
            black, white = np.array(settings.output_range)
            return 255 / (white - black), -255 * black / (white - black)
        if values.dtype.kind != "f" or image_input(self.model.signature).dtype == "uint8":
            return np.array(1), np.array(0)
        return np.array(settings.std) / settings.scale, np.array(settings.mean) / settings.scale


TASK = Image
