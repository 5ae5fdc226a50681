"""The user's limits on which convolution kernels may be chosen."""

from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Limits:
    """--workspace-limit and --deny. `deny` has algorithm names, in which * stands for any text."""

    workspace_bytes: int = 1 << 30
    deny: tuple[str, ...] = ()

    def rejection(self, algorithm: str, workspace_bytes: int = 0) -> tuple[str, str | None] | None:
        """The reason and its detail, if the kernel is ruled out."""
        if any(fnmatchcase(algorithm, pattern) for pattern in self.deny):
            return "denied", None
        if workspace_bytes > self.workspace_bytes:
            return "workspace", f"needs {workspace_bytes} bytes, and the limit is {self.workspace_bytes}"
        return None
