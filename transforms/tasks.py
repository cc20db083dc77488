"""Hand tasks to the workers before any is started."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam


class SpreadTasks(beam.PTransform):
    """Calls `list_tasks` with its input's one value and `arguments`, and spreads what it returns.

    Beam's `Reshuffle` picks keys at random, which can put all of a few tasks on one worker. The
    local runner deals numbered keys out in turn, so listing the largest first balances the load.
    """

    def __init__(self, list_tasks: Callable[..., Iterable[Any]], *arguments: Any) -> None:
        super().__init__()
        self._list_tasks = list_tasks
        self._arguments = arguments

    def expand(self, value: beam.PCollection) -> beam.PCollection:
        numbered = beam.FlatMap(_numbered, self._list_tasks, *self._arguments)
        return (
            value
            | "List" >> numbered.with_output_types(tuple[int, Any])
            | "Spread" >> beam.GroupByKey()
            | "Unwrap" >> beam.FlatMap(_tasks)
        )


def _numbered(
    value: Any, list_tasks: Callable[..., Iterable[Any]], *arguments: Any
) -> Iterator[tuple[int, Any]]:
    yield from enumerate(list_tasks(value, *arguments))


def _tasks(group: tuple[int, Iterable[Any]]) -> Iterable[Any]:
    return group[1]
