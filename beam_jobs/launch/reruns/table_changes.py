"""For `--append`: what today's tables say of the files that a data set has already seen."""

import dataclasses
from collections.abc import Iterable, Sequence

from beam_jobs.output.input_lists import InputFile
from schemas.file_tables import FileTables
from transforms.io.packed.known_members import Member
from transforms.io.sources import unpacked_path


@dataclasses.dataclass
class TableChanges:
    """
    Attributes:
        contradicted: Files and members whose records went in under another row.
        to_retry: The first paths of files that gave no record, and have another row now.
        members_to_retry: The same for members, by archive and name.
    """

    contradicted: list[str] = dataclasses.field(default_factory=list)
    to_retry: set[str] = dataclasses.field(default_factory=set)
    members_to_retry: set[tuple[str, str]] = dataclasses.field(default_factory=set)


def compare(
    tables: FileTables,
    held: Sequence[InputFile],
    members: Iterable[Member],
    found: dict[str, InputFile],
    taken: set[int],
) -> TableChanges:
    """Marks the rows that are about earlier inputs, so that none is reported as without a file.

    Args:
        found: Today's files, by the first path of the input that each is.
        taken: The rows that are about new files.
    """
    changes = TableChanges()

    def differs(path: str, name: str, was: Sequence[str | None], is_present: bool) -> bool:
        rows = tables.rows_of(path, name)
        if not is_present and taken.intersection(
            rows
        ):  # a new file has the name of one that is gone
            return False
        for index in rows:
            tables.rows[index].has_file = True
        row, listed = tables.meaning(path, name)
        # A table need not keep the rows of earlier nights. Leaving a list is a change of split.
        return row not in (None, was[0]) or (
            listed != was[1] and (is_present or listed is not None)
        )

    for old in (old for old in held if old.role == "data" and not old.is_archive):
        file = found.get(old.path, old)
        if differs(file.path, file.name, old.table_values, old.path in found):
            if old.records == 0:
                changes.to_retry.add(old.path)
            else:
                changes.contradicted.append(file.path)
    firsts = {old.path: old.first_path for old in held if old.is_archive}
    latest = {(firsts.get(m.archive, m.archive), m.name): m for m in members}
    for (archive, name), member in latest.items():
        if differs(
            unpacked_path(member.archive, name), name, member.table_values, archive in found
        ):
            if member.records == 0:
                changes.members_to_retry.add((member.archive, name))
                changes.to_retry.add(archive)
            else:
                changes.contradicted.append(f"{member.archive}: {name}")
    return changes
