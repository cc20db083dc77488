"""Shows the progress of a job: bars on a terminal, and a plain line now and then in a log."""

import contextlib
import contextvars
import dataclasses
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardmill.commands.display import printable, size_text
from shardmill.storage import has_fast_seeks
from transforms.staging.control import RunControl

LOG_SECONDS = 30
MANY_OBJECTS = 1000  # deleting fewer objects is too quick to report
# The command line sets this, because it prints the warnings itself, after the summary.
IN_COMMAND = contextvars.ContextVar("in_command", default=False)


@dataclasses.dataclass
class Progress:
    """Prints a run's notices, warnings and progress, and keeps the notices for the summary."""

    quiet: bool
    notices: list[str] = dataclasses.field(default_factory=list)

    def notice(self, text: str) -> None:
        self.notices.append(text)
        if not self.quiet:
            print(f"note: {printable(text)}", file=sys.stderr)

    def deleted(self, done: int, total: int) -> None:
        if not self.quiet and total >= MANY_OBJECTS:
            print(f"clear up: {done:,} of {total:,} objects", file=sys.stderr, flush=True)

    def warn(self, warnings: Sequence[Mapping[str, Any]]) -> None:
        if not self.quiet and not IN_COMMAND.get():
            print_warnings(warnings)

    @contextlib.contextmanager
    def watching(
        self, control: RunControl, stages: Sequence[str], max_rejects: float
    ) -> Iterator[None]:
        """Shows the progress of `stages` while the block runs.

        A thread reads the small files that finished tasks leave in staging, so this works on every
        runner. It also stops the workers once their rejects together are more than `max_rejects`.
        """
        display: _Log | _Bars = (
            _Bars() if not self.quiet and sys.stderr.isatty() else _Log(self.quiet)
        )
        waiting = list(stages)
        ended = threading.Event()

        def look() -> None:
            while waiting:
                done, total, rejects, has_ended = control.progress_of(waiting[0])
                if rejects > max_rejects:
                    control.stop()
                if total:
                    display.show(
                        waiting[0], total if has_ended else min(done, total), total, has_ended
                    )
                if not has_ended:
                    return
                waiting.pop(0)

        def watch() -> None:
            while True:
                began = time.monotonic()
                with contextlib.suppress(OSError):  # a missed look is no reason to stop a job
                    look()
                shortest = 0.25 if has_fast_seeks(control.staging.root) else 5
                pause = max(shortest, 20 * (time.monotonic() - began))
                if ended.wait(pause):
                    return

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            try:
                yield
            finally:
                ended.set()
                watcher.join()
            look()
        finally:
            display.close()


def print_warnings(warnings: Sequence[Mapping[str, Any]]) -> None:
    sys.stdout.flush()
    for warning in warnings:
        print(printable(f"warning: {warning['code']}: {warning['message']}"), file=sys.stderr)


class _Log:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._began = self._printed = time.monotonic()

    def show(self, stage: str, done: int, total: int, complete: bool) -> None:
        now = time.monotonic()
        if self._quiet or not (complete or now - self._printed >= LOG_SECONDS):
            return
        rate = done / max(now - self._began, 1e-3)
        if complete:
            line = f"{size_text(total)} in {now - self._began:.1f} s"
            self._began = now
        else:
            line = f"{done / total:.0%} of {size_text(total)}, {size_text(rate)}/s"
            line += f", {(total - done) / rate:,.0f} s left" if rate else ""
        print(f"{stage}: {line}", file=sys.stderr, flush=True)
        self._printed = now

    def close(self) -> None:
        pass


class _Bars:
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bars = progress.Progress(
            progress.TextColumn("{task.description:8}"),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            auto_refresh=False,  # its thread would still be there when workers are forked
            redirect_stdout=False,
        )
        self._tasks: dict[str, Any] = {}
        self._bars.start()

    def show(self, stage: str, done: int, total: int, complete: bool) -> None:
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage, total=total)
        self._bars.update(self._tasks[stage], completed=done, refresh=True)

    def close(self) -> None:
        self._bars.stop()
