"""The engine's entry point, which the supervisor runs."""

import sys

from gpu.device.discovery import start_driver
from service.ipc.children import USES_GPU, inherit

inherited = inherit()
if sys.argv[-2] == USES_GPU:
    start_driver(int(sys.argv[-1]))

from service.engine.process import main  # noqa: E402 (signals are set before the slow imports)

sys.exit(main(*inherited))
