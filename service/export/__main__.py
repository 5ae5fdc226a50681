"""Usage: python -m service.export PARENT_PID SNAPSHOT HxW|dynamic FILE.onnx. Its last line is any error."""

import sys
from pathlib import Path

from gpu.processes import die_with

if __name__ == "__main__":
    parent, snapshot, size, target = sys.argv[1:]
    die_with(int(parent))
    try:
        from service.export.networks import load_network
        from service.export.to_onnx import export

        height, _, width = size.partition("x")
        export(load_network(Path(snapshot)), (int(height), int(width)) if width else None, Path(target))
    except Exception as error:  # the libraries raise nearly anything, and PyTorch wraps the cause
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        sys.exit("\n" + (" ".join(str(error).split())[:500].rstrip(".") or type(error).__name__))
