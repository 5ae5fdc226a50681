"""The GPU's JPEG engines, through nvJPEG. NVIDIA publishes the library with no Python binding."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_void_p

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from gpu.errors import DeviceError
from gpu.kernels.resample import JpegImage

_HARDWARE_BACKEND = 3
# Chroma is then upsampled as libjpeg does it.
_INTERPOLATE_CHROMA = 1 << 5
_INTERLEAVED_RGB = 5


class NvJpeg:
    """A device's hardware JPEG decoder, for one thread at a time. Raises DeviceError where the GPU has none.

    Creating it takes a second, and would invalidate a capture that another thread had under way.
    """

    def __init__(self, stream: int) -> None:
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path or "libnvjpeg.so.13")
        except (RuntimeError, OSError) as error:
            raise DeviceError("libnvjpeg cannot be loaded; it comes with the gpu extra") from error
        self._stream, self._handle, self._state = c_void_p(stream), c_void_p(), c_void_p()
        # What the state was initialised for, or 0 after a failure.
        self._batch_size = 0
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
        # Each row is an nvjpegImage_t: the addresses of four channels, and their pitches.
        images = np.zeros((len(jpegs), 8), np.uint64)
        images[:, 0], images[:, 4] = addresses, [3 * jpeg.crop.width for jpeg in jpegs]
        files = np.array([[j.address for j in jpegs], [j.jpeg.nbytes for j in jpegs]], np.uint64)
        library, pointers = self._library, (c_void_p(each.ctypes.data) for each in (*files, images))
        count, handles = len(jpegs), (self._handle, self._state)
        initialized_for, self._batch_size = self._batch_size, 0
        if count != initialized_for and library.nvjpegDecodeBatchedInitialize(
            *handles, count, 1, _INTERLEAVED_RGB
        ):
            return False
        if library.nvjpegDecodeBatched(*handles, *pointers, self._stream):
            return False
        self._batch_size = count
        return True
