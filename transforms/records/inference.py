"""Infers the schema from the first records of the input, and from the options that correct it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError, first_few
from shardmill.format.features import Feature
from shardmill.format.inference import SAMPLE_BYTES, SAMPLE_RECORDS, FeatureSummary
from transforms.io import metadata
from transforms.io.ledger import Ledger, describe_reject
from transforms.io.metadata import as_meant
from transforms.io.sources import Source
from transforms.records import numbers
from transforms.records.fitting import LABEL_SEPARATOR, as_array, label_names
from transforms.records.options import Choices
from transforms.records.rows import Row, read_rows

_SAMPLE_FILES = 16
_DTYPE_OF_KIND = {"f": "float32", "i": "int64", "u": "int64", "O": "string"}


def sample_rows(files: Sequence[Source], choices: Choices, encoding: str | None) -> list[Row]:
    """Returns the first rows of up to 16 files, which are spread evenly over the input.

    Raises:
        JobError: The input has no record that can be read.
    """
    filled = [source for source in files if source.size]
    step = max(math.ceil(len(filled) / _SAMPLE_FILES), 1)
    ledger, rows = Ledger(max_kept=1), list[Row]()
    # The other files are looked at only if those that come first have no record at all.
    for chosen in (filled[offset::step] for offset in range(step)):
        for source in chosen:
            size = 0
            for count, row in enumerate(read_rows(source, ledger, choices.wanted, encoding), 1):
                rows.append(row)
                size += row.size
                if count * len(chosen) >= SAMPLE_RECORDS or size * len(chosen) >= SAMPLE_BYTES:
                    break
        if rows:
            return rows
    cause = f" The first fault is: {describe_reject(ledger.rejects[0])}" if ledger.rejects else ""
    raise JobError(f"{first_few(files)}: there is no record to infer the features from.{cause}")


def inferred_schema(rows: Sequence[Row], choices: Choices) -> Schema:
    """Returns the schema that the sampled rows and the options give.

    Raises:
        UsageError: An option names no feature, or the sample leaves a feature's type open.
    """
    names = list(dict.fromkeys(name for row in rows for name in row.cells))
    _check_names_exist(names, choices, rows[0].origin.source)
    label_cells = (row.cells.get(choices.roles.get("labels", "")) for row in rows)
    separator = metadata.label_separator(cell for cell in label_cells if isinstance(cell, str))

    features, labels_are_names = [], False
    for name in names:
        if name == choices.roles.get("split"):
            continue
        own = [row for row in rows if name in row.cells]
        dtype, shape = _dtype_and_shape(name, own, choices, separator)
        _check_fits_roles(name, dtype, shape, choices)
        is_label = name == choices.label
        labels_are_names |= is_label and dtype == "string"
        try:
            features.append(Feature(name, "int64" if is_label else dtype, shape, label=is_label))
        except ValueError as error:
            raise UsageError(f"{error}. Pass --shape {name}=-1 to keep it as one list.") from None
    if not features:
        raise JobError(f"{rows[0].origin.source}: the records have no feature to write.")
    return Schema.of(
        features,
        labels_are_names=labels_are_names,
        numbered_classes=labels_are_names,
        id_feature=choices.roles.get("id"),
        group_feature=choices.roles.get("group"),
        details={LABEL_SEPARATOR: separator},
    )


def _dtype_and_shape(
    name: str, rows: Sequence[Row], choices: Choices, separator: str
) -> tuple[str, tuple[int | None, ...]]:
    """Returns a feature's dtype in the input, and its shape, from the rows that have it."""
    is_label_list = name == choices.roles.get("labels")
    seen, inner_shapes = FeatureSummary(), set[tuple[int, ...]]()
    typed: list[tuple[Row, str]] = []  # These are the cells of CSV files, with their rows.
    first_fault = ""
    for row in rows:
        cell = row.cells[name]
        try:
            if row.form == "examples":
                seen.add(cell)
            elif row.form == "parquet":
                values = as_array(name, cell)
                inner_shapes.update([values.shape[1:]] if values.size else [])
                seen.note("length", len(values))
                if values.size or isinstance(cell, np.ndarray):
                    seen.dtypes.add(_DTYPE_OF_KIND[values.dtype.kind])
            else:
                seen.note("length", 1)
                texts = label_names(name, cell, separator) if is_label_list else [cell]
                typed += [(row, text) for text in texts]
        except BadRecord as fault:  # Decoding will report the cell, if any other cell is good.
            first_fault = first_fault or f"{row.origin.source}: {row.origin.place}: {fault}"

    dtype = choices.dtypes.get(name)
    if dtype is None:
        dtypes = seen.dtypes | ({_dtype_of_texts(name, typed, choices)} if typed else set())
        if dtypes == {"int64", "float32"} and all(row.form != "examples" for row in rows):
            dtypes = {"float32"}
        if not dtypes and first_fault:
            raise UsageError(f"{first_fault}\nMend the column, or leave it out with --features.")
        if len(dtypes) != 1:
            found = f"values of the types {' and '.join(sorted(dtypes))}" if dtypes else "no value"
            raise UsageError(
                f"{rows[0].origin.source}: in the first records, {name!r} has {found}. Name its "
                f"type with --types {name}=float, int or string, or leave it out with --features."
            )
        [dtype] = dtypes

    if name in choices.shapes:
        return dtype, choices.shapes[name]
    shortest, longest = seen.ranges.get("length", (1, 1))
    inner = min(inner_shapes, default=())
    if is_label_list or shortest != longest or not longest or (dtype == "string" and longest > 1):
        return dtype, (None, *inner)
    return dtype, (longest, *inner) if longest > 1 or inner else ()


def _dtype_of_texts(name: str, typed: Sequence[tuple[Row, str]], choices: Choices) -> str:
    """Returns the dtype of a column of a CSV file."""
    if name in (choices.roles.get("id"), choices.roles.get("group")):
        return "string"
    if name == choices.label:
        return _dtype_of_labels(typed)
    try:
        return numbers.dtype_of([(text, row.decimal_mark) for row, text in typed])
    except ValueError as error:
        row, text = typed[error.args[0]]
        raise UsageError(
            f"{row.origin.source}: {row.origin.place}: the column {name!r} looks like numbers, but "
            f"{text[:60]!r} is no plain number. Write plain numbers, or pass --types {name}=string "
            f"to keep the column as text. With --types {name}=float, such a row is a bad record."
        ) from None


def _dtype_of_labels(typed: Sequence[tuple[Row, str]]) -> str:
    """Returns `int64` for class indices, `float32` for measured values, and otherwise `string`."""
    labels = [(row, as_meant(text)) for row, text in typed if not numbers.MISSING.fullmatch(text)]
    if not labels or any(numbers.is_code(text) for _, text in labels):
        return "string"
    if all(text.isdecimal() for _, text in labels):
        return "int64"
    kinds = {type(numbers.parse(text, row.decimal_mark)) for row, text in labels}
    return "float32" if kinds - {int} == {float} else "string"


def _check_names_exist(names: Sequence[str], choices: Choices, source: Source) -> None:
    named: dict[str, Any] = {
        "--features": choices.features,
        "--columns": choices.roles.values(),
        "--shape": choices.shapes,
        "--types": choices.dtypes,
    }
    for option, given in named.items():
        if unknown := [name for name in given if name not in names]:
            raise UsageError(
                f"{option}: the first records of {source} have no feature {unknown[0]!r}. The "
                f"features that are read are: {first_few(names, limit=30)}."
            )


def _check_fits_roles(
    name: str, dtype: str, shape: tuple[int | None, ...], choices: Choices
) -> None:
    if dtype == "string" and shape not in ((), (None,)):
        raise UsageError(f"--shape: {name!r} holds bytes or text, so its shape can only be -1.")
    for role in (role for role, feature in choices.roles.items() if feature == name):
        if dtype == "float32":
            raise UsageError(
                f"--columns {role}={name}: the feature holds floats, and the {role} must be whole "
                f"numbers or text. A value to predict needs no role. To convert a column of a "
                f"table, pass --types {name}=int or {name}=string."
            )
        if shape != ((None,) if role == "labels" else ()):
            remedy = f" For several labels, pass labels={name}." if role == "label" else ""
            wanted = "be a list of any length" if role == "labels" else "have one value in a record"
            raise UsageError(f"--columns {role}={name}: the feature must {wanted}.{remedy}")
