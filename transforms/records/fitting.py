"""Fits the cells of a row to the schema's features, and says why if a row does not fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from schemas import splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError
from schemas.warnings import DataWarning
from shardmill.format import protos
from shardmill.format.features import Feature
from transforms.io import metadata
from transforms.io.ledger import Ledger
from transforms.records import numbers
from transforms.records.options import Choices
from transforms.records.rows import Row

LABEL_SEPARATOR = "label_separator"  # This key of the schema's details says how to split a cell.
_EXACT_IN_FLOAT32 = 1 << 24  # float32 holds every whole number up to this one.


class Fitter:
    """Turns rows into records of one schema.

    An Example must have the schema's types already. The cells of a table are converted.
    """

    def __init__(self, schema: Schema, choices: Choices, ledger: Ledger) -> None:
        self._features = schema.features("train")
        self._schema, self._choices, self._ledger = schema, choices, ledger
        self._known = {*self._features, *choices.roles.values()}
        self._naming = frozenset(choices.roles.values())
        self._rounded: set[str] = set()

    def record(self, row: Row) -> dict[str, Any]:
        """Returns the value of each feature, in the feature's shape.

        Raises:
            BadRecord: The row does not fit the schema.
            JobError: The row shows that the type which was inferred for a column is wrong.
        """
        if unknown := row.cells.keys() - self._known:
            raise BadRecord(
                "unknown feature",
                f"{min(unknown)!r} is not in the schema. Name the features to keep with --features",
            )
        return {name: self._value(feature, row) for name, feature in self._features.items()}

    def served_record(self, row: Row) -> dict[str, Any]:
        """Returns the record for an Example that is served, which needs no label, id or group."""
        record = {}
        for name, feature in self._features.items():
            if feature.label or (name in self._naming and name not in row.cells):
                record[name] = self._blank(feature)
            else:
                record[name] = self._value(feature, row)
        return record

    def split(self, row: Row) -> str | None:
        """Returns the split that `--columns split=` gives a row, or None if it gives none."""
        name = self._choices.roles.get("split")
        if name is None:
            return None
        if name not in row.cells:
            raise BadRecord("missing feature", f"the record has no {name!r}, which is its split")
        cell = row.cells[name]
        values = [] if cell is None else as_array(name, cell).ravel().tolist()
        if len(values) > 1:
            raise BadRecord("not a split", f"{name!r} has {len(values)} values")
        text = _as_text(values[0]).strip() if values else ""
        try:
            return splits.as_given(text) if text else None
        except ValueError as error:
            raise BadRecord("not a split", f"{name!r}: {error}") from None

    def _blank(self, feature: Feature) -> Any:
        if feature.varies:
            return []
        if feature.label and self._schema.labels_are_names:
            return next(iter(self._schema.classes or ()), "")
        return b"" if feature.dtype == "string" else 0

    def _value(self, feature: Feature, row: Row) -> Any:
        name = feature.name
        is_class_name = feature.label and self._schema.labels_are_names
        dtype = "string" if is_class_name else feature.dtype
        values: Any
        if row.form == "examples":
            values = _values_in_example(feature, dtype, row.cells)
        elif name not in row.cells:
            raise BadRecord("missing feature", f"the table has no column {name!r}")
        else:
            values = self._values_in_cell(feature, dtype, row)
        if feature.label and feature.varies:
            try:
                metadata.check_is_not_multi_hot([_as_text(value) for value in values])
            except ValueError as error:
                raise BadRecord("not a list of labels", f"{name!r}: {error}") from None
        if is_class_name:
            values = [_class_name(name, value) for value in values]
        value = _in_shape(feature, dtype, values)
        if name in self._naming and isinstance(value, str | bytes) and not value:
            raise BadRecord("missing value", f"{name!r} is empty")
        return value

    def _values_in_cell(self, feature: Feature, dtype: str, row: Row) -> Any:
        """Returns the values in a table's cell as a flat list or array of `dtype`."""
        name, cell = feature.name, row.cells[feature.name]
        if isinstance(cell, str) and feature.label and feature.varies:
            cell = label_names(name, cell, self._schema.details[LABEL_SEPARATOR])
        if not isinstance(cell, list | np.ndarray):
            return [self._converted(name, dtype, cell, row)]
        values = as_array(name, cell)
        # --shape may flatten nested lists or add axes, but must not move values between axes.
        has_own_shape = values.size and values.ndim > 1
        is_reshaped = name in self._choices.shapes and values.ndim != len(feature.shape)
        if has_own_shape and not is_reshaped and values.shape[1:] != feature.shape[1:]:
            raise BadRecord("wrong length", f"{name!r} has the shape {list(values.shape)}")
        is_same_kind = (dtype, values.dtype.kind) in (("float32", "f"), ("int64", "i"))
        if is_same_kind:
            return values.ravel()
        return [self._converted(name, dtype, item, row) for item in values.ravel().tolist()]

    def _converted(self, name: str, dtype: str, cell: Any, row: Row) -> Any:
        """Returns one value of a table as `dtype`."""
        if cell is None or cell != cell:
            raise BadRecord("missing value", f"{name!r} is {'null' if cell is None else 'NaN'}")
        if dtype == "string":
            if row.form == "csv" and name in self._naming and name != self._choices.roles.get("id"):
                return metadata.as_meant(cell)
            return cell if isinstance(cell, bytes) else _as_text(cell)
        is_text = isinstance(cell, str | bytes)
        number = self._parsed(name, _as_text(cell), row) if is_text else cell
        if dtype == "float32":
            self._warn_if_rounded(name, number)
            return float(number)
        if not isinstance(number, int):
            whole = numbers.exact_whole(_as_text(cell))
            if whole is None:
                raise self._wrong_type(name, cell, row, "is not a whole number", "float")
            number = whole
        if not -(2**63) <= number < 2**63:
            raise self._wrong_type(name, cell, row, "is too large for int64", "string")
        return number

    def _parsed(self, name: str, text: str, row: Row) -> int | float:
        number = numbers.parse(text, row.decimal_mark)
        if number is None:
            if numbers.MISSING.fullmatch(text):
                raise BadRecord("missing value", f"{name!r} is {repr(text) if text else 'empty'}")
            raise BadRecord("not a number", f"{name!r} is {text[:60]!r}")
        if name not in self._choices.dtypes and numbers.is_code(text):
            raise self._wrong_type(name, text, row, "would lose digits as a number", "string")
        return number

    def _wrong_type(self, name: str, cell: Any, row: Row, fault: str, better: str) -> Exception:
        """Returns a bad record if the user chose the column's type, and otherwise an error.

        If such rows were bad records, `--max-bad-records` would drop sound data for a wrong guess.
        """
        if name in self._choices.dtypes:
            return BadRecord("wrong type", f"{name!r} is {cell}, which {fault}")
        better = "string" if name in self._naming else better
        return JobError(
            f"{row.origin.source}: {row.origin.place}: {name!r} is {cell}, which {fault}. The "
            f"column's type was inferred from the first rows. Pass --types {name}={better}."
        )

    def _warn_if_rounded(self, name: str, number: float) -> None:
        if name in self._rounded or not _EXACT_IN_FLOAT32 < abs(number) < 2**64:
            return
        if abs(float(np.float32(number)) - number) >= 1:
            self._rounded.add(name)
            message = (
                f"{name!r} has numbers that are too long for float32, which keeps about 7 digits. "
                f"If they are ids or times, pass --types {name}=int or {name}=string."
            )
            self._ledger.warn(DataWarning("rounded", message))


def as_array(name: str, cell: Any) -> np.ndarray:
    """Returns a cell as an array with at least one axis. Text and bytes stay Python objects.

    Raises:
        BadRecord: The cell has a null, or lists of different lengths.
    """
    if isinstance(cell, np.ndarray):
        return cell
    items = np.array(cell if isinstance(cell, list) else [cell], object)
    kinds = set(map(type, items.flat))
    if type(None) in kinds:
        raise BadRecord("missing value", f"{name!r} has a null")
    if list in kinds:
        raise BadRecord("wrong length", f"the lists within {name!r} differ in length")
    if kinds == {int}:
        return items.astype(np.int64 if items.max() < 2**63 else np.uint64)
    return items.astype(np.float64) if kinds == {float} else items


def label_names(name: str, cell: str, separator: str) -> list[str]:
    """Returns the labels that a cell of text lists, by the rules of `--metadata`."""
    try:
        return metadata.label_names(cell, separator)
    except ValueError as error:
        raise BadRecord("not a list of labels", f"{name!r}: {error}") from None


def _values_in_example(feature: Feature, dtype: str, cells: Mapping[str, Any]) -> Any:
    """Returns a feature's values. As in TensorFlow, a list that is left out is an empty list."""
    name, values = feature.name, cells.get(feature.name)
    if values is None:
        if feature.varies:
            return []
        remedy = "" if feature.label else f". If it may be left out, pass --shape {name}=-1"
        raise BadRecord("missing feature", f"the record has no {name!r}{remedy}")
    if protos.kind_of(values) != dtype:
        raise BadRecord("wrong type", f"{name!r} is {protos.kind_of(values)}, not {dtype}")
    return values


def _in_shape(feature: Feature, dtype: str, values: Any) -> Any:
    """Returns flat values in the feature's shape, or raises `BadRecord` if their count is wrong."""
    name, count, size = feature.name, len(values), feature.fixed_size
    if feature.varies and count % size:
        raise BadRecord("wrong length", f"{name!r} has {count} values, not a multiple of {size}")
    if not feature.varies and count != size:
        raise BadRecord(
            "wrong length",
            f"{name!r} has {count} values, not {size}. If its length varies, pass "
            f"--shape {name}=-1",
        )
    if not feature.shape:
        return values[0]
    if dtype == "string":
        return values
    return np.reshape(values, (-1, *feature.fixed_shape) if feature.varies else feature.fixed_shape)


def _class_name(name: str, value: str | bytes) -> str:
    try:
        text = value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise BadRecord("not a class", f"{name!r} holds bytes that are not text") from None
    if not text:
        raise BadRecord("missing value", f"{name!r} is empty")
    return text


def _as_text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
