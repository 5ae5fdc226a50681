"""A captured CUDA graph, and the access-policy window on its kernel nodes."""

from collections.abc import Sequence
from typing import Any

from gpu.device.cuda.driver import check, cu, release
from gpu.device.streams import Call, CapturedGraph
from gpu.plan.l2.policy import L2Window

_WINDOW = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW


class CudaGraph(CapturedGraph):
    """Calls captured from the stream that they were bound to."""

    def __init__(self, stream: Any, calls: Sequence[Call], after: Sequence[Sequence[int]]) -> None:
        self._stream = stream
        self._calls = calls  # they own the library plans that the graph's nodes point into
        check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            _queue(stream, calls, after)
        finally:
            captured = cu.cuStreamEndCapture(stream)
        self._plain = self._replayed = _Executable(check(captured), stream)
        self._copy: _Executable | None = None

    def replay(self) -> None:
        check(cu.cuGraphLaunch(self._replayed.executable, self._stream))

    def close(self) -> None:
        self.set_window(0, None)
        self._plain.close()

    def set_window(self, address: int, window: L2Window | None) -> None:
        """Sets the window on the nodes of a copy. A replay ignores the stream's own window, and an
        executable graph that is updated keeps the windows that it had."""
        if self._copy:
            self._copy.close()
        self._copy, self._replayed = None, self._plain
        if window is None:
            return
        value = cu.CUkernelNodeAttrValue()
        policy = value.accessPolicyWindow
        policy.base_ptr, policy.num_bytes, policy.hitRatio = address, window.nbytes, window.ratio
        policy.hitProp = cu.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING
        # The lines that do not persist are cached as they would be without a window.
        policy.missProp = cu.CUaccessProperty.CU_ACCESS_PROPERTY_NORMAL
        copy = check(cu.cuGraphClone(self._plain.graph))
        for node in _kernel_nodes(copy) if window.nbytes else ():
            check(cu.cuGraphKernelNodeSetAttribute(node, _WINDOW, value))
        self._copy = _Executable(copy, self._stream)

    def use_window(self, used: bool) -> None:
        self._replayed = self._copy if used and self._copy else self._plain

    def windows(self) -> list[tuple[int, L2Window]]:
        nodes = _kernel_nodes(self._replayed.graph)
        values = [check(cu.cuGraphKernelNodeGetAttribute(node, _WINDOW)) for node in nodes]
        policies = [value.accessPolicyWindow for value in values]
        return [(int(policy.base_ptr), L2Window(policy.num_bytes, policy.hitRatio)) for policy in policies]


class _Executable:
    def __init__(self, graph: Any, stream: Any) -> None:
        self.graph, self.executable = graph, check(cu.cuGraphInstantiate(graph, 0))
        check(cu.cuGraphUpload(self.executable, stream))

    def close(self) -> None:
        release(cu.cuGraphExecDestroy(self.executable))
        release(cu.cuGraphDestroy(self.graph))


def _queue(stream: Any, calls: Sequence[Call], after: Sequence[Sequence[int]]) -> None:
    """Makes the calls under capture, each with its own dependencies in place of the stream's order."""
    is_sequence = all(index - 1 in own for index, own in enumerate(after) if index)
    last_nodes: list[list[Any]] = []
    for index, call in enumerate(calls):
        if not is_sequence:
            nodes = [node for earlier in after[index] for node in last_nodes[earlier]]
            replacing = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
            check(cu.cuStreamUpdateCaptureDependencies(stream, nodes, None, len(nodes), replacing))
        call()
        if not is_sequence:
            last_nodes.append(
                [cu.CUgraphNode(int(node)) for node in check(cu.cuStreamGetCaptureInfo(stream))[3]]
            )


def _kernel_nodes(graph: Any) -> list[Any]:
    _, count = check(cu.cuGraphGetNodes(graph, 0))
    nodes, _ = check(cu.cuGraphGetNodes(graph, count))
    kernel = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
    return [node for node in nodes if check(cu.cuGraphNodeGetType(node)) == kernel]
