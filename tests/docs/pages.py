"""Runs the code on a page of the manual, from top to bottom, in a folder with the demo's inputs.

Blocks marked `sh` and `python` are run. Blocks marked `bash` and `py` are not, because they need
real data or a cluster. A `toml` or `python` block whose first line is `# FILE: name` is saved under
that name instead. A `text` block right after a block that is run shows what that block prints: its
lines must be printed in that order, with any numbers in place of those with a decimal point or a
unit, and a line of `...` stands for lines that are left out.
"""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
_MEASURED = re.compile(r"-?\d[\d,]*\.\d+(e[-+]\d+)?|\d[\d,]*(?= [kMG]?i?B\b)")


def run_page(page, run_shardmill):
    """Runs a page in the current folder. Returns the number of blocks that were run."""
    names, count = {"__name__": "page"}, 0
    for language, code, shown in _BLOCK.findall(page.read_text()):
        if saved := re.match(r"# FILE: (\S+)\n", code):
            Path(saved[1]).write_text(code)
        elif language in ("sh", "python"):
            printed = io.StringIO()
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                if language == "python":
                    exec(compile(code, str(page), "exec"), names)
                else:
                    _run_commands(code, run_shardmill, printed)
            _check_output(shown, printed.getvalue(), page)
            count += 1
    return count


def _run_commands(code, run_shardmill, printed):
    """A command that is meant to fail ends in a comment such as `# exits with 2`."""
    for line in filter(str.strip, code.replace("\\\n", " ").splitlines()):
        expected = re.search(r"# exits with (\d)", line)
        if line.startswith("shardmill ") and not re.search(r" [|>] ", line):
            status = run_shardmill(shlex.split(line, comments=True)[1:])
        else:
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            done = subprocess.run(
                ["bash", "-c", line],
                capture_output=True,
                text=True,
                env=os.environ | {"PATH": path},
            )
            printed.write(done.stderr + done.stdout)
            status = done.returncode
        assert status == (int(expected[1]) if expected else 0), f"{line}\n{printed.getvalue()}"


def _check_output(shown, printed, page):
    def plain(text):
        text = _MEASURED.sub("N", text.replace(f"{Path.cwd()}/", ""))
        return " ".join(text.split())

    rest = plain(printed)
    for line in shown.splitlines():
        for piece in map(plain, line.split("...")):
            assert piece in rest, f"{page.name} shows {line!r}, and the code printed:\n{printed}"
            rest = rest[rest.index(piece) + len(piece) :]
