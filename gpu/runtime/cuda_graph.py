"""A captured CUDA graph, and the access-policy window on its kernel nodes."""

from collections.abc import Sequence
from typing import Any

from gpu.plan.l2 import L2Window
from gpu.runtime.device import Call, Recording
from gpu.runtime.driver import check, cu, release

_WINDOW = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW


class CudaGraph(Recording):
    """It is replayed on `main`, and captured on `stream`, which is the one that the calls use."""

    def __init__(self, main: Any, stream: Any, calls: Sequence[Call]) -> None:
        self._stream = main
        self._calls = calls  # they own the library plans that the graph's nodes point into
        # Libraries load their modules at the first launch, which must not happen under capture.
        for call in calls if stream is main else ():
            call()
        check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            for call in calls:
                call()
        finally:
            captured = cu.cuStreamEndCapture(stream)
        self._captured = self._graph, self._executable = self._instantiate(check(captured))

    def replay(self) -> None:
        check(cu.cuGraphLaunch(self._executable, self._stream))

    def close(self) -> None:
        self.set_window(0, L2Window())
        self._destroy()

    def set_window(self, address: int, window: L2Window) -> None:
        """It goes on the nodes of a copy, since a replay ignores the stream's own window. With an empty
        window, the graph is again exactly the one that was captured."""
        if self._graph is not self._captured[0]:
            self._destroy()
            self._graph, self._executable = self._captured
        if not window.nbytes:
            return
        value = cu.CUkernelNodeAttrValue()
        policy = value.accessPolicyWindow
        policy.base_ptr, policy.num_bytes, policy.hitRatio = address, window.nbytes, window.ratio
        policy.hitProp = cu.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING
        # The weights that do not persist are cached as they would be without a window.
        policy.missProp = cu.CUaccessProperty.CU_ACCESS_PROPERTY_NORMAL
        copy = check(cu.cuGraphClone(self._graph))
        for node in _kernel_nodes(copy):
            check(cu.cuGraphKernelNodeSetAttribute(node, _WINDOW, value))
        self._graph, self._executable = self._instantiate(copy)

    def windows(self) -> list[tuple[int, L2Window]]:
        values = [
            check(cu.cuGraphKernelNodeGetAttribute(node, _WINDOW)) for node in _kernel_nodes(self._graph)
        ]
        policies = [value.accessPolicyWindow for value in values]
        return [(int(policy.base_ptr), L2Window(policy.num_bytes, policy.hitRatio)) for policy in policies]

    def _instantiate(self, graph: Any) -> tuple[Any, Any]:
        executable = check(cu.cuGraphInstantiate(graph, 0))
        check(cu.cuGraphUpload(executable, self._stream))
        return graph, executable

    def _destroy(self) -> None:
        release(cu.cuGraphExecDestroy(self._executable))
        release(cu.cuGraphDestroy(self._graph))


def _kernel_nodes(graph: Any) -> list[Any]:
    _, count = check(cu.cuGraphGetNodes(graph, 0))
    nodes, _ = check(cu.cuGraphGetNodes(graph, count))
    kernel = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
    return [node for node in nodes if check(cu.cuGraphNodeGetType(node)) == kernel]
