"""With this folder on PYTHONPATH, an engine opens Triton's interpreter as its GPU."""

import sys
from contextlib import nullcontext

if "service.engine" in sys.orig_argv:
    from gpu.device import discovery
    from gpu.device.interpreter import InterpreterDevice

    def open_gpu(index, cache_dir):
        device = InterpreterDevice()
        device.name, device.uuid = f"cuda:{index}", "none"
        return nullcontext(device)

    discovery.open_gpu = open_gpu
