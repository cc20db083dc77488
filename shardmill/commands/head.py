"""`shardmill head` prints the first records of a data set or of bare TFRecord files."""

import argparse
import base64
import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardmill.commands import invocation
from shardmill.commands.display import number_text, printable, shape_text, table
from shardmill.format import protos
from shardmill.format.manifest import Manifest
from shardmill.format.records import iter_records
from shardmill.format.split_patterns import training_first
from shardmill.reading.examples import iter_examples

_VALUES_SHOWN = 6


def main(argv: Sequence[str]) -> int:
    description = "Print the first records. Those of a data set are shown as the reader gives them."
    examples = ["out/clips --split test -n 1", "raw/train0000.tfrecord"]
    parser = invocation.parser_for("head", description, examples)
    parser.add_argument(
        "-n",
        "--records",
        type=int,
        default=3,
        metavar="N",
        help="how many records to print (default: 3)",
    )
    parser.add_argument(
        "--split", help="the split of a data set to read, by default its first training split"
    )
    return invocation.run(parser, argv, _head)


def _head(arguments: argparse.Namespace) -> int:
    if arguments.records < 0:
        raise invocation.WrongUsageError("-n must be 0 or more.")
    found = invocation.resolve(arguments.paths)
    if isinstance(found, Manifest):
        records = _examples(found, arguments.split)
    else:
        records = _bare_records(found)
    shown = list(itertools.islice(records, arguments.records))
    if arguments.json:
        print(json.dumps([_as_strict_json(record) for _, record in shown], allow_nan=False))
        return 0
    for title, record in shown:
        flat = record
        if "feature_lists" in record:
            flat = {**record["context"], **record["feature_lists"]}
        rows = [(name, *_dtype_shape_and_values(values)) for name, values in flat.items()]
        print(printable(title), table(["feature", "dtype", "shape", "values"], rows), "", sep="\n")
    return 0


def _examples(manifest: Manifest, split: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Returns a title and the decoded features for each record of a split."""
    split = split or training_first(manifest.splits)[0]
    try:
        examples = iter_examples(manifest.folder, split)
    except ValueError as error:
        raise invocation.WrongUsageError(str(error)) from None
    return ((f"{split}, record {number}", example) for number, example in enumerate(examples))


def _bare_records(files: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields a title and the stored features for each record of the files.

    A `SequenceExample` has the keys `context` and `feature_lists`. A record that cannot be parsed,
    or has no features, is given as its bytes under the key `data`.
    """
    for path in files:
        for number, record in enumerate(iter_records(path)):
            parsed: dict[str, Any] = {}
            with contextlib.suppress(ValueError):
                context, lists = protos.parse_record(record.data)
                parsed = dict(sorted(context.items()))
                if lists:
                    steps = {name: protos.parse_feature_list(lists[name]) for name in sorted(lists)}
                    parsed = {"context": parsed, "feature_lists": steps}
            yield (
                f"{path}, record {number} at offset {record.offset}",
                parsed or {"data": record.data},
            )


def _dtype_shape_and_values(values: Any) -> tuple[str, str, str]:
    """Returns a feature's three cells in the table. Only the first few values are shown."""
    if values is None:
        return "empty", "[0]", ""
    if isinstance(values, list) and values and not isinstance(values[0], bytes):  # a feature list
        dtype, _, first = _dtype_shape_and_values(values[0])
        return dtype, f"{len(values)} steps", f"first: {first}"
    array = np.array(values, object) if isinstance(values, bytes | list) else np.asarray(values)
    items = [_item_text(item) for item in array.ravel()[:_VALUES_SHOWN].tolist()]
    if array.size > _VALUES_SHOWN:
        items.append("...")
    text = ", ".join(items)
    return "string" if array.dtype == object else array.dtype.name, shape_text(array.shape), text


def _item_text(item: Any) -> str:
    """Returns one value as short text. Binary data is shown as its size and its first bytes."""
    if not isinstance(item, bytes):
        return number_text(item) if isinstance(item, float) else str(item)
    text = _as_text(item)
    if text is None:
        more = " ..." if len(item) > 8 else ""
        return f"<{len(item):,} bytes: {item[:8].hex(' ')}{more}>"
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def _as_text(data: bytes) -> str | None:
    """Returns `data` as a string if it is printable UTF-8, and otherwise None."""
    with contextlib.suppress(UnicodeDecodeError):
        if (text := data.decode()).replace("\n", "").replace("\t", "").isprintable():
            return text
    return None


def _as_strict_json(value: Any) -> Any:
    """Returns `value` in types that strict JSON can hold.

    Binary data becomes `{"base64": ...}`. NaN and the infinities become strings.
    """
    if isinstance(value, dict):
        return {name: _as_strict_json(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.dtype != object and np.isfinite(value).all()
        return value.tolist() if is_plain else _as_strict_json(value.tolist())
    if isinstance(value, list):
        return [_as_strict_json(item) for item in value]
    if isinstance(value, bytes):
        text = _as_text(value)
        return {"base64": base64.b64encode(value).decode()} if text is None else text
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
