"""The engine's entry point, which the supervisor runs."""

import sys

from service.ipc.children import inherit

inherited = inherit()

from service.engine.process import main  # noqa: E402 (signals are set before the slow imports)

sys.exit(main(*inherited))
