"""Lets a test watch, fail or drop each step by which a run changes a local folder."""

import contextlib
import functools

import pytest

from shardmill.storage.local import LocalStore

# A small or a published file gets its name by a rename, so every commit is made of these steps.
FILE_STEPS = ("_rename", "delete")
ALL_STEPS = (*FILE_STEPS, "delete_tree")


@contextlib.contextmanager
def intercepted(handler, steps=ALL_STEPS):
    """Calls `handler(do_it, step, paths)` in place of each step, until the block ends.

    `do_it()` carries the step out, and `step` is its name. `paths` holds the source and the target
    of a rename, or the one path that is deleted.
    """

    def replacement_for(step):
        original = getattr(LocalStore, step)

        def replacement(store, *arguments):
            paths = tuple(argument for argument in arguments if isinstance(argument, str))
            handler(functools.partial(original, store, *arguments), step, paths)

        return replacement

    with pytest.MonkeyPatch.context() as patch:
        for step in steps:
            patch.setattr(LocalStore, step, replacement_for(step))
        yield
