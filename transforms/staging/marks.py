"""Progress as names of files, so that one listing shows it, on any runner."""

import dataclasses
import re
from typing import NamedTuple

from transforms.io import storage
from transforms.staging.folder import Staging

_TOTAL, _END = "total", "end"
_MARK = re.compile(r"([^.].*)_(\d+)_(\d+)")


class StageProgress(NamedTuple):
    """`done` and `total` are weights, in bytes."""

    done: int
    total: int
    rejects: int
    has_ended: bool


@dataclasses.dataclass(frozen=True)
class Marks:
    staging: Staging
    stage: str

    def begin(self, total: int) -> None:
        self.finish_task(_TOTAL, total)

    def finish_task(self, task: str, weight: int, rejects: int = 0) -> None:
        storage.touch(f"{self._folder}/{task}_{weight}_{rejects}")

    def end(self) -> None:
        self.finish_task(_END, 0)

    def read(self) -> StageProgress:
        weights, rejects = {}, 0
        for found in storage.walk(self._folder):
            mark = _MARK.fullmatch(found.path.rpartition("/")[2])
            if not mark:  # a file manager may leave files of its own
                continue
            task, weight, count = mark.groups()
            weights[task] = int(weight)
            rejects += int(count)
        total = weights.pop(_TOTAL, 0)
        return StageProgress(sum(weights.values()), total, rejects, _END in weights)

    @property
    def _folder(self) -> str:
        return self.staging.path(f"progress/{self.stage}")
