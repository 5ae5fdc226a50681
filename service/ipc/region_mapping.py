"""Maps a client's file, which the client can cut short at any time.

Touching a page beyond the end of a mapped file raises SIGBUS. The handler here puts anonymous memory in the
mapping's place and marks it as cut, so the access goes on and only the requests that use it fail. Wayland's
compositors guard their clients' buffers in the same way.
"""

import ctypes
import mmap
import signal
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

from gpu.graph.tensors import Array

_SA_SIGINFO, _MAP_FIXED = 4, 0x10
_libc = ctypes.CDLL(None)


class _SignalInfo(ctypes.Structure):
    """The start of Linux's siginfo_t for a fault. A `code` above 0 means that the kernel sent it."""

    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),
        ("address", ctypes.c_size_t),
    )


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    """The C library's struct sigaction on x86-64 and AArch64."""

    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class RegionMapping(mmap.mmap):
    """A shared mapping of a part of a client's file."""

    address: int
    end: int
    is_cut = False

    @property
    def is_whole(self) -> bool:
        """Whether the file has reached to the mapping's end whenever that was tested. A file that grows again
        has new pages, which a GPU that has locked the old ones would not see."""
        self.is_cut = self.is_cut or self.size() < self.end
        return not self.is_cut


_mappings: WeakSet[RegionMapping] = WeakSet()


def map_region(path: str, offset: int, nbytes: int) -> tuple[RegionMapping, Array]:
    """Maps these bytes of a file. The mapping lasts until the last array that lies in it is gone."""
    _handle_sigbus()
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    with Path(path).open("r+b") as file:
        mapping = RegionMapping(file.fileno(), skipped + nbytes, offset=offset - skipped)
    array = np.frombuffer(mapping, np.uint8)
    mapping.address, mapping.end = array.ctypes.data, offset + nbytes
    _mappings.add(mapping)
    return mapping, array[skipped:]


@cache
def _handle_sigbus() -> _SignalAction:
    """Installs the handler. Python's own handlers run only after the instruction that faults, so never. The
    cache keeps the callback alive."""
    action = _SignalAction(_Handler(_on_sigbus), flags=_SA_SIGINFO)
    _libc.sigaction(signal.SIGBUS, ctypes.byref(action), None)
    return action


def _on_sigbus(number: int, info: Any, context: object) -> None:
    for mapping in _mappings.copy() if info.contents.code > 0 else ():
        if 0 <= info.contents.address - mapping.address < len(mapping):
            mapping.is_cut = True
            place = ctypes.c_void_p(mapping.address), ctypes.c_size_t(len(mapping))
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            if _libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0)) != -1:
                return
    _libc.signal(number, None)  # the default action, which ends the process
    signal.raise_signal(number)
