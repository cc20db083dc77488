"""A user's own `preprocessing_fn`, which the code calls the user's step.

This module loads the function and explains its errors. It does not import TensorFlow, so planning
can use it. `step_tracing` runs the function on tensors.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from schemas.errors import JobError


@dataclasses.dataclass(frozen=True)
class UserStep:
    """A `preprocessing_fn` that can be sent to the workers, and called like the function itself.

    Attributes:
        path: The file that defines the function. Error messages name it.
        method: The function, if it is a method of the job.
        code: Otherwise, the content of the `--preprocess` file, which a worker may not have.
    """

    path: str
    method: Callable[[Any], Any] | None = None
    code: bytes = b""

    @classmethod
    def of_method(cls, method: Callable[[Any], Any]) -> "UserStep":
        """Makes the step from a job's `preprocessing_fn` method."""
        return cls(inspect.getfile(inspect.unwrap(method)), method)

    @classmethod
    def of_file(cls, path: str, code: bytes) -> "UserStep":
        """Makes the step from a file's content, or raises `JobError` for a syntax error in it."""
        step = cls(path, code=code)
        with step.explaining_errors():
            compile(code, path, "exec")
        return step

    def __call__(self, inputs: Any) -> Any:
        with self.explaining_errors():
            return (self.method or _function_in(self.path, self.code))(inputs)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turns an exception into a `JobError` that names the line in the user's file."""
        try:
            yield
        except JobError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self.path]
            if isinstance(error, SyntaxError) and error.filename == self.path:
                lines.append(error.lineno)
            place = f"line {lines[-1]}" if lines else "preprocessing_fn"
            raise JobError(f"{self.path}: {place}: {type(error).__name__}: {error}") from None


@functools.lru_cache(1)
def _function_in(path: str, code: bytes) -> Any:
    """Runs a file's code as a module, and returns the `preprocessing_fn` that it defines."""
    module = sys.modules["_shardmill_preprocess"] = types.ModuleType("_shardmill_preprocess")
    module.__file__ = path
    exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    if not callable(getattr(module, "preprocessing_fn", None)):
        raise JobError(f"{path} defines no function preprocessing_fn(inputs).")
    return module.preprocessing_fn
