"""The `IO` service on this machine: files within one folder, and a shell that starts there."""

import os
from pathlib import Path

from trioagent.engine.io import OnOutput
from trioagent.local.files import LocalFiles
from trioagent.local.shell import Shell

__all__ = ["LocalIO"]


class LocalIO(LocalFiles):
    """With `sandbox`, commands run under bubblewrap; raises `ValueError` if they cannot."""

    def __init__(self, workspace: str | os.PathLike[str] = ".", *, sandbox: bool = False) -> None:
        super().__init__(Path(workspace))
        self._shell = Shell(self.workspace, sandbox=sandbox)

    async def run(self, command: str, on_output: OnOutput) -> int:
        return await self._shell.run(command, on_output)
