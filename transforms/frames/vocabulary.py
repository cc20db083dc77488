"""Reads class names from YouTube-8M's `vocabulary.csv` or AudioSet's `class_labels_indices.csv`."""

from schemas import limits
from schemas.errors import JobError
from transforms.io.tables import Table, first_titled, has_open_quote, whole_number

_NAME_TITLES = ("display_name", "name")


def read_vocabulary(table: Table) -> list[str]:
    """Returns the class names in the order of their indices.

    An index that the table does not list gets an empty name.

    Raises:
        JobError: The table lacks the columns Index and Name (or display_name), or a row is wrong.
    """
    found = table.header(
        lambda titles: bool(first_titled(titles, ["index"]) and first_titled(titles, _NAME_TITLES))
    )
    if not found:
        raise JobError(f"{table.source}: no row has the titles Index and Name (or display_name).")
    header, rows = found
    titles = header.texts
    index_at = table.column(header, "index")
    name_at = table.column(header, first_titled(titles, _NAME_TITLES) or "name")

    names: dict[int, str] = {}
    for row in rows:
        cells, place = row.texts, table.place(row.number)
        if row.is_remark or cells == titles:  # Files that were joined repeat the header.
            continue
        if any(cells[len(titles) :]):
            raise JobError(
                f"{place}: {len(cells)} cells under {len(titles)} titles. "
                "Put quotes around a name that holds the separator."
            )
        cells += [""] * len(titles)
        index = whole_number(cells[index_at])
        if index is None or not 0 <= index < limits.LABEL:
            raise JobError(f"{place}: {cells[index_at]!r} is not a class index.")
        if table.format == "text" and has_open_quote(cells[name_at]):
            raise JobError(f"{place}: a quote in the name of {index} is not closed.")
        if names.setdefault(index, cells[name_at]) != cells[name_at]:
            raise JobError(f"{place}: the index {index} has two names.")
    if not any(names.values()):
        raise JobError(f"{table.source}: the vocabulary lists no classes, or none has a name.")
    return [names.get(index, "") for index in range(max(names) + 1)]
