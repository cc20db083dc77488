"""Hand tasks to the workers before any is started."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam

from transforms.io import storage


class SpreadTasks(beam.PTransform):
    """Calls `list_tasks` once its input, a single signal, arrives, and spreads what it returns.

    Beam's `Reshuffle` picks keys at random, which can put all of a few tasks on one worker. The
    local runner deals numbered keys out in turn, so listing the largest first balances the load.
    """

    def __init__(self, list_tasks: Callable[[], Iterable[Any]]) -> None:
        super().__init__()
        self._list_tasks = list_tasks

    def expand(self, signal: beam.PCollection) -> beam.PCollection:
        numbered = beam.FlatMap(_numbered, self._list_tasks).with_output_types(tuple[int, Any])
        return (
            signal
            | "List" >> numbered
            | "Spread" >> beam.GroupByKey()
            | "Unwrap" >> beam.FlatMap(_tasks)
        )


def _numbered(_: Any, list_tasks: Callable[[], Iterable[Any]]) -> Iterator[tuple[int, Any]]:
    yield from enumerate(list_tasks())


def _tasks(group: tuple[int, Iterable[Any]]) -> Iterable[Any]:
    return group[1]


class RunTasks(beam.PTransform):
    """Signal in, signal out: spreads the tasks over `step`, and saves all its results as JSON."""

    def __init__(self, list_tasks: Callable[[], Iterable[Any]], step: Any, results: str) -> None:
        super().__init__()
        self._spread = SpreadTasks(list_tasks)
        self._step = step
        self._results = results

    def expand(self, signal: beam.PCollection) -> beam.PCollection:
        return (
            signal
            | "Tasks" >> self._spread
            | "Run" >> self._step
            | "Collect" >> beam.combiners.ToList()
            | "Save" >> beam.Map(_save, self._results)
        )


def _save(results: list[Any], path: str) -> None:
    storage.write_json(path, results)
