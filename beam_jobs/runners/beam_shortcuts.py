"""Skip work that Beam repeats for each step of a local pipeline.

tf.Transform's analysis has dozens of steps. For each, several times over, Beam inspects every
method that a DoFn inherits, builds an argument parser to look up one option, and runs bzip2 over
a pickle that never leaves the machine. That is a third of a small job's time. The shortcuts change
no result, and Beam is as it was once the block ends.
"""

import bz2
import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

from apache_beam.internal import cloudpickle_pickler
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms import core


@contextlib.contextmanager
def beam_shortcuts() -> Iterator[None]:
    inspect_arguments, make_view = core.get_function_args_defaults, PipelineOptions.view_as
    methods: dict[Any, Any] = {}
    views: dict[tuple[int, type], tuple[Any, Any]] = {}

    def arguments(function: Any) -> Any:
        if not isinstance(function, types.MethodType):
            return inspect_arguments(function)
        if function.__func__ not in methods:
            methods[function.__func__] = inspect_arguments(function)
        return tuple(map(list, methods[function.__func__]))

    def view_as(options: Any, group: type) -> Any:
        # All views of some options share their values, so one for each group is enough.
        if (id(options), group) not in views:
            views[id(options), group] = options, make_view(options, group)
        return views[id(options), group][1]

    uncompressed = types.SimpleNamespace(
        compress=lambda data, **_: data,
        decompress=lambda data: bz2.decompress(data) if data.startswith(b"BZh") else data,
    )
    with contextlib.ExitStack() as stack:
        for owner, name, shortcut in (
            (core, "get_function_args_defaults", arguments),
            (PipelineOptions, "view_as", view_as),
            (cloudpickle_pickler, "bz2", uncompressed),
        ):
            stack.callback(functools.partial(setattr, owner, name, getattr(owner, name)))
            setattr(owner, name, shortcut)
        yield
