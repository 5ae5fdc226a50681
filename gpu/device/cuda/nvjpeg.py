"""The GPU's JPEG engines, through nvJPEG. NVIDIA publishes the library with no Python binding."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from gpu.device.interface import Device
from gpu.errors import DeviceError
from gpu.graph.tensors import Array
from gpu.kernels.launch import ceil_div
from gpu.kernels.resample import JpegImage

_HARDWARE_BACKEND = 3
# Chroma is then upsampled as libjpeg does it.
_INTERPOLATE_CHROMA = 1 << 5
_INTERLEAVED_RGB = 5
# Submitting an image takes the host several times as long as the engines take, so threads share a batch.
_THREADS, _MIN_THREAD_IMAGES = 4, 4


class NvJpeg:
    """A device's hardware JPEG decoder. Raises DeviceError where the GPU has none."""

    def __init__(self, stream: int, device: Device) -> None:
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path or "libnvjpeg.so.13")
        except (RuntimeError, OSError) as error:
            raise DeviceError("libnvjpeg cannot be loaded; it comes with the gpu extra") from error
        self._stream, self._handle = c_void_p(stream), c_void_p()
        self._states = [c_void_p() for _ in range(_THREADS)]
        self._threads = ThreadPoolExecutor(_THREADS, "nvjpeg", device.make_current)
        with device.lock:
            status = self._library.nvjpegCreateEx(
                _HARDWARE_BACKEND, None, None, _INTERPOLATE_CHROMA, byref(self._handle)
            )
            for state in self._states:
                status = status or self._library.nvjpegJpegStateCreate(self._handle, byref(state))
        if status:
            self.close()
            raise DeviceError(f"nvJPEG cannot use JPEG engines on this GPU (status {status})")

    def close(self) -> None:
        self._threads.shutdown()
        for state in filter(None, self._states):
            self._library.nvjpegJpegStateDestroy(state)
        if self._handle:
            self._library.nvjpegDestroy(self._handle)

    def decode(self, jpegs: Sequence[JpegImage], addresses: Sequence[int]) -> bool:
        # Each row is an nvjpegImage_t: the addresses of four channels, and their pitches.
        images = np.zeros((count := len(jpegs), 8), np.uint64)
        images[:, 0], images[:, 4] = addresses, [3 * jpeg.crop.width for jpeg in jpegs]
        files = np.array([[j.jpeg.ctypes.data for j in jpegs], [j.jpeg.nbytes for j in jpegs]], np.uint64)
        share = max(ceil_div(count, _THREADS), _MIN_THREAD_IMAGES)
        own, *others = [
            (state, files[:, first : first + share], images[first : first + share])
            for state, first in zip(self._states, range(0, count, share), strict=False)
        ]
        jobs = [self._threads.submit(self._submit, *each) for each in others]
        return not any([self._submit(*own), *(job.result() for job in jobs)])

    def _submit(self, state: c_void_p, files: Array, images: Array) -> int:
        """Starts decoding the files at these addresses and lengths, and returns nvJPEG's status."""
        library, pointers = self._library, (c_void_p(each.ctypes.data) for each in (*files, images))
        return int(
            library.nvjpegDecodeBatchedInitialize(self._handle, state, len(images), 1, _INTERLEAVED_RGB)
            or library.nvjpegDecodeBatched(self._handle, state, *pointers, self._stream)
        )
