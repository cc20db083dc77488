"""A `preprocessing_fn` of the user's: where it comes from, and its errors. No TensorFlow."""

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
    """A job's `method`, or the function in a file's `code`, which so travels to the workers."""

    path: str
    method: Callable[[Any], Any] | None = None
    code: bytes = b""

    @classmethod
    def of_method(cls, method: Callable[[Any], Any]) -> "UserStep":
        return cls(inspect.getfile(inspect.unwrap(method)), method)

    @classmethod
    def of_file(cls, path: str, code: bytes) -> "UserStep":
        step = cls(path, code=code)
        with step.explaining_errors():
            compile(code, path, "exec")
        return step

    def __call__(self, inputs: Any) -> Any:
        with self.explaining_errors():
            return (self.method or _function_in(self.path, self.code))(inputs)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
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
    module = sys.modules["_shardmill_preprocess"] = types.ModuleType("_shardmill_preprocess")
    module.__file__ = path
    exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    if not callable(getattr(module, "preprocessing_fn", None)):
        raise JobError(f"{path} defines no function preprocessing_fn(inputs).")
    return module.preprocessing_fn
