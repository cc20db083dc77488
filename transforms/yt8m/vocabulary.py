"""Reads class names from YouTube-8M's `vocabulary.csv` or AudioSet's `class_labels_indices.csv`."""

import re

from schemas import limits
from schemas.errors import JobError
from transforms.io.sources import Source
from transforms.io.tables import read_rows, whole_number


def read_vocabulary(source: Source) -> list[str]:
    """Returns the class names in the order of their indices.

    An index that the file does not list gets an empty name.

    Raises:
        JobError: The file lacks the columns Index and Name (or display_name), or a row is wrong.
    """
    rows = read_rows(source, long_cells=True)
    for _, cells in rows:
        titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
        if "index" in titles and {"name", "displayname"} & set(titles):
            break
    else:
        raise JobError(f"{source}: no row has the titles Index and Name (or display_name).")
    header = cells
    index_at = titles.index("index")
    name_at = titles.index("displayname" if "displayname" in titles else "name")

    names: dict[int, str] = {}
    for line, cells in rows:
        if cells == header:  # Files that were joined repeat the header.
            continue
        if any(cells[len(header) :]):
            raise JobError(
                f"{source}: line {line}: {len(cells)} cells under {len(header)} titles. "
                "Put quotes around a name that holds the separator."
            )
        cells += [""] * len(header)
        index = whole_number(cells[index_at])
        if index is None or not 0 <= index < limits.LABEL:
            raise JobError(f"{source}: line {line}: {cells[index_at]!r} is not a class index.")
        if "\n" in cells[name_at]:
            raise JobError(f"{source}: line {line}: a quote in the name of {index} is not closed.")
        if names.setdefault(index, cells[name_at]) != cells[name_at]:
            raise JobError(f"{source}: line {line}: the index {index} has two names.")
    if not names:
        raise JobError(f"{source}: the vocabulary lists no classes.")
    return [names.get(index, "") for index in range(max(names) + 1)]
