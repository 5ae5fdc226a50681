"""The GPU's JPEG engines, through nvJPEG. NVIDIA publishes the library with no Python binding."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p

from cuda.pathfinder import load_nvidia_dynamic_lib

from gpu.errors import DeviceError
from gpu.kernels.resample import JpegImage

_HARDWARE_BACKEND = 3
# Chroma is then upsampled as libjpeg does it.
_INTERPOLATE_CHROMA = 1 << 5
_INTERLEAVED_RGB = 5


class _Image(ctypes.Structure):
    _fields_ = (("channel", c_void_p * 4), ("pitch", c_size_t * 4))


class NvJpeg:
    """A hardware JPEG decoder in the current context. Raises DeviceError where the GPU has none."""

    def __init__(self, stream: int) -> None:
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path or "libnvjpeg.so.13")
        except (RuntimeError, OSError) as error:
            raise DeviceError("libnvjpeg cannot be loaded; it comes with the gpu extra") from error
        self._stream, self._handle, self._state = c_void_p(stream), c_void_p(), c_void_p()
        status = self._library.nvjpegCreateEx(
            _HARDWARE_BACKEND, None, None, _INTERPOLATE_CHROMA, byref(self._handle)
        ) or self._library.nvjpegJpegStateCreate(self._handle, byref(self._state))
        if status:
            self.close()
            raise DeviceError(f"nvJPEG cannot use JPEG engines on this GPU (status {status})")

    def close(self) -> None:
        if self._state:
            self._library.nvjpegJpegStateDestroy(self._state)
        if self._handle:
            self._library.nvjpegDestroy(self._handle)

    def decode(self, jpegs: Sequence[JpegImage], addresses: Sequence[int]) -> bool:
        count, session = len(jpegs), (self._handle, self._state)
        images = (_Image * count)()
        for image, jpeg, address in zip(images, jpegs, addresses, strict=True):
            image.channel[0], image.pitch[0] = address, 3 * jpeg.crop.width
        files = (c_void_p * count)(*(jpeg.jpeg.ctypes.data for jpeg in jpegs))
        lengths = (c_size_t * count)(*(jpeg.jpeg.nbytes for jpeg in jpegs))
        return not (
            self._library.nvjpegDecodeBatchedInitialize(*session, count, 1, _INTERLEAVED_RGB)
            or self._library.nvjpegDecodeBatched(*session, files, lengths, images, self._stream)
        )
