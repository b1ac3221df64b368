"""Following a page of the manual as its reader would, in the current folder.

`adframe` commands and Python run in this process, which saves importing torch for each, and the server takes a free
port. All else goes to bash as it is written.
"""

import contextlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

from app.cli import main
from tests.app.servers import REPOSITORY, serving
from tests.workspaces import wait_until

ADDRESS = "http://127.0.0.1:8000"
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$|(?<=\n\n)((?: {4}[^\n]*\n)+)", re.MULTILINE | re.DOTALL)


def blocks(page, section=None):
    """Each block of code, as its language and text. An indented one is shell."""
    text = (REPOSITORY / "docs" / page).read_text(encoding="utf-8")
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return [(language, code) if code else ("sh", indented) for language, code, indented in _BLOCK.findall(text)]


def commands(script):
    """A command goes on after a backslash, and while a quote is open."""
    pending = ""
    for line in script.replace("\\\n", "").splitlines(keepends=True):
        pending += line
        with contextlib.suppress(ValueError):
            if shlex.split(pending):
                yield pending.strip()
            pending = ""
    assert not pending


class Reader(contextlib.ExitStack):
    """`outputs` has what each step printed. `replace` maps a page's words to those of this test."""

    def __init__(self):
        super().__init__()
        self.outputs, self.replace, self.server, self.names = [], {}, None, {"__name__": "__main__"}

    def follow(self, page, section=None):
        for language, code in blocks(page, section):
            if language == "python":
                self._record(code, self._python)
            elif language == "sh":
                for command in commands(code):
                    self.run(command)
            else:
                assert code in self.outputs[-1][1], "the page shows other output than the command's"

    def run(self, command):
        program = command.split()[0]
        self._record(command, {"adframe": self._adframe, "export": self._export}.get(program, self._bash))

    def output(self, words):
        """What the one step with these words printed."""
        (printed,) = [printed for step, printed in self.outputs if words in step]
        return printed

    def answers(self, route):
        return [json.loads(printed) for step, printed in self.outputs if step.startswith("curl") and route in step]

    def _record(self, step, carry_out):
        text = step
        for written, meant in self.replace.items():
            text = text.replace(written, meant)
        for address in re.findall(r"https?://[^/\s\"']+", text):
            assert address == self.replace.get(ADDRESS), f"a test reaches only its own server, not {address}"
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            carry_out(text)
        self.outputs.append((step, printed.getvalue()))

    def _python(self, code):
        exec(code, self.names)

    def _export(self, command):
        self.enter_context(mock.patch.dict(os.environ, (word.split("=") for word in shlex.split(command)[1:])))

    def _bash(self, command):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        done = subprocess.run(["bash", "-ec", command], capture_output=True, text=True, env=os.environ | {"PATH": path})
        assert done.returncode == 0, f"{command}\n{done.stderr}"
        print(done.stdout, end="")

    def _adframe(self, command):
        command, _, target = command.partition(" > ")
        arguments = shlex.split(command)[1:]
        if arguments[0] == "serve":
            (folder,) = arguments[1:]
            self.server = self.enter_context(serving(Path(folder).absolute(), admin_token=None))
            self.replace[ADDRESS] = f"http://127.0.0.1:{self.server.base_url.port}"
            return
        try:
            main(arguments)
        except SystemExit as exit:
            assert not exit.code, f"{command}: {exit.code}"
        if target:
            Path(target).write_text(sys.stdout.getvalue())
        if arguments[0] == "swap":  # a reader takes longer to type than the server to follow
            wait_until(lambda: self.server.get("/readyz").json()["generation"] == arguments[2])
