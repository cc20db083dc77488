"""Two PTransforms that hand tasks out to a runner's workers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam


class OnePerKey(beam.PTransform):
    """Takes pairs of a key and a task, and gives the tasks, spread over the workers by their keys.

    `beam.Reshuffle` would pick keys at random. That can put all of a few tasks on one worker, and
    an engine that recomputes a part of such a shuffle doubles some elements and loses others.
    """

    def expand(self, keyed: beam.PCollection) -> beam.PCollection:
        return keyed | beam.GroupByKey() | beam.Map(_first_of_group)


class SpreadTasks(beam.PTransform):
    """Calls `list_tasks(element, *arguments)` on its one input element, and spreads the tasks.

    The local runner deals tasks out in turn, so listing the largest first balances the load.
    """

    def __init__(self, list_tasks: Callable[..., Iterable[Any]], *arguments: Any) -> None:
        super().__init__()
        self._list_tasks = list_tasks
        self._arguments = arguments

    def expand(self, element: beam.PCollection) -> beam.PCollection:
        numbered = beam.FlatMap(_numbered_tasks, self._list_tasks, *self._arguments)
        keyed = element | "List" >> numbered.with_output_types(tuple[int, Any])
        return keyed | "Spread" >> OnePerKey()


def _numbered_tasks(element: Any, list_tasks: Any, *arguments: Any) -> Iterator[tuple[int, Any]]:
    yield from enumerate(list_tasks(element, *arguments))


def _first_of_group(group: tuple[Any, Iterable[Any]]) -> Any:
    return next(iter(group[1]))
