"""A captured CUDA graph, and the access-policy window on its kernel nodes."""

from collections.abc import Sequence
from typing import Any

from gpu.plan.l2 import L2Window
from gpu.runtime.device import Call, Recording
from gpu.runtime.driver import check, cu, release

_WINDOW = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW


class CudaGraph(Recording):
    def __init__(self, stream: Any, calls: Sequence[Call]) -> None:
        self._stream = stream
        self._calls = calls  # they own the library plans that the graph's nodes point into
        # Libraries load their modules at the first launch, which must not happen under capture.
        for call in calls:
            call()
        check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            for call in calls:
                call()
        finally:
            captured = cu.cuStreamEndCapture(stream)
        self._graph = check(captured)
        self._executable = self._instantiate()

    def replay(self) -> None:
        check(cu.cuGraphLaunch(self._executable, self._stream))

    def close(self) -> None:
        release(cu.cuGraphExecDestroy(self._executable))
        release(cu.cuGraphDestroy(self._graph))

    def node_types(self) -> list[str]:
        """Such as "KERNEL" or "MEMSET", one for each node."""
        return [node_type for _, node_type in self._nodes()]

    def set_window(self, address: int, window: L2Window) -> None:
        """It goes on the nodes, since a replay ignores the stream's own window."""
        value = cu.CUkernelNodeAttrValue()
        if window.nbytes:
            policy = value.accessPolicyWindow
            policy.base_ptr, policy.num_bytes, policy.hitRatio = address, window.nbytes, window.ratio
            policy.hitProp = cu.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING
            # The weights that do not persist are cached as they would be without a window.
            policy.missProp = cu.CUaccessProperty.CU_ACCESS_PROPERTY_NORMAL
        for node in self._kernel_nodes():
            check(cu.cuGraphKernelNodeSetAttribute(node, _WINDOW, value))
        previous, self._executable = self._executable, self._instantiate()
        check(cu.cuGraphExecDestroy(previous))

    def windows(self) -> list[tuple[int, L2Window]]:
        values = [check(cu.cuGraphKernelNodeGetAttribute(node, _WINDOW)) for node in self._kernel_nodes()]
        policies = [value.accessPolicyWindow for value in values]
        return [(int(policy.base_ptr), L2Window(policy.num_bytes, policy.hitRatio)) for policy in policies]

    def _instantiate(self) -> Any:
        executable = check(cu.cuGraphInstantiate(self._graph, 0))
        check(cu.cuGraphUpload(executable, self._stream))
        return executable

    def _nodes(self) -> list[tuple[Any, str]]:
        _, count = check(cu.cuGraphGetNodes(self._graph, 0))
        nodes, _ = check(cu.cuGraphGetNodes(self._graph, count))
        return [
            (node, check(cu.cuGraphNodeGetType(node)).name.removeprefix("CU_GRAPH_NODE_TYPE_"))
            for node in nodes
        ]

    def _kernel_nodes(self) -> list[Any]:
        return [node for node, node_type in self._nodes() if node_type == "KERNEL"]
