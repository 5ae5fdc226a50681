"""The worker's entry point, which the supervisor runs."""

from service.ipc.children import inherit

inherited = inherit()

from service.worker.process import main  # noqa: E402 (signals are set before the slow imports)

main(*inherited)
