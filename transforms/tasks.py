"""Hand tasks to the workers before any is started, and check that each counted once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam

from schemas.errors import JobError


class OnePerKey(beam.PTransform):
    """Pairs of a key and a task, to the tasks, spread over the workers by their keys.

    Beam's `Reshuffle` picks keys at random. That can put all of a few tasks on one worker, and an
    engine that recomputes a part of it doubles and loses elements.
    """

    def expand(self, keyed: beam.PCollection) -> beam.PCollection:
        return keyed | beam.GroupByKey() | beam.Map(_first_of)


class SpreadTasks(beam.PTransform):
    """Calls `list_tasks` with its input's one value and `arguments`, and spreads what it returns.

    The local runner deals numbered keys out in turn, so listing the largest first
    balances the load.
    """

    def __init__(self, list_tasks: Callable[..., Iterable[Any]], *arguments: Any) -> None:
        super().__init__()
        self._list_tasks = list_tasks
        self._arguments = arguments

    def expand(self, value: beam.PCollection) -> beam.PCollection:
        numbered = beam.FlatMap(_numbered, self._list_tasks, *self._arguments)
        return (
            value | "List" >> numbered.with_output_types(tuple[int, Any]) | "Spread" >> OnePerKey()
        )


def _numbered(
    value: Any, list_tasks: Callable[..., Iterable[Any]], *arguments: Any
) -> Iterator[tuple[int, Any]]:
    yield from enumerate(list_tasks(value, *arguments))


def _first_of(group: tuple[Any, Iterable[Any]]) -> Any:
    return next(iter(group[1]))


def check_each_once(planned: Iterable[object], done: Iterable[object], what: str) -> None:
    expected, found = Counter(planned), Counter(done)
    if found != expected:
        raise JobError(
            f"of {expected.total():,} {what}, the runner lost {(expected - found).total():,} and "
            f"counted {(found - expected).total():,} too often, so nothing is published. The same "
            "command continues the work."
        )
