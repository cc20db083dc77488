"""Finds the split and the class that the folders above a source give.

A folder with a split's usual name, such as `train`, always decides. Where there is none, a folder
with a suffixed name, such as `train-clean-100` or `test_other`, is a split under its own name. Such
a name is weaker evidence, because `train_horn` may be a class and `test-data` may be any folder. So
it does not count above the input, nor where the folder is a class.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from schemas import splits
from schemas.dataset import Schema
from schemas.errors import first_few
from schemas.warnings import DataWarning
from transforms.io.sources import Source

_LIBRISPEECH = re.compile(r"(train|dev|test)-(clean|other)(-\d+)?")


def folder_split(source: Source, schema: Schema) -> str:
    """Returns the split that the source's folders give, which is `train` if they give none."""
    named = splits.from_the_split_down(source.lineage) or suffixed_in(source, schema)
    return named[0].lower() if named else "train"


def split_and_class(source: Source, schema: Schema, what: str) -> tuple[str, str]:
    """Returns the split and the class of a source whose label comes from its folders.

    Args:
        what: The word for the source in an error.

    Raises:
        BadRecord: The source lies directly in a split's folder.
    """
    classes = schema.classes or schema.first_classes
    named = suffixed_in(source, schema)
    if len(named) < 2:
        return splits.split_and_class(source.lineage, classes, what)
    split, *below = named
    known = [name for name in below if name in classes]
    return split.lower(), known[-1] if known else below[0]


def doubtful_splits(sources: Iterable[Source], schema: Schema) -> Iterator[DataWarning]:
    """Warns of folders such as `test_tone` that became splits beside folders such as `dog`."""
    suffixed: dict[tuple[str, ...], list[str]] = {}
    with_other_folders = set()
    one_for_each_folder = {(s.root, s.name.rpartition("/")[0]): s for s in sources}
    for source in one_for_each_folder.values():
        if len(folders := source.folders) == 1:
            continue
        if len(suffixed_in(source, schema)) == 1:
            suffixed.setdefault(folders[:-1], []).append(folders[-1])
        elif not splits.from_folder(folders[-1]):
            with_other_folders.add(folders[:-1])
    if names := sorted(n for parent in with_other_folders for n in suffixed.get(parent, ())):
        message = (
            f"{first_few(names)}: each of these folders has become a split, because of how its "
            "name starts, and the folders beside it have not. If they are classes, put all of "
            "them into one folder named train."
        )
        yield DataWarning("split_from_folder", message, len(names))


def suffixed_in(source: Source, schema: Schema) -> list[str]:
    """Returns the folder above a source that is a split such as `dev-clean`, and those below it.

    The list is empty if there is no such folder, or if the data set knows only the usual names.
    """
    if not schema.suffixed_splits:
        return []
    classes = [*(schema.classes or ()), *schema.first_classes]
    given = source.given or {}
    if "label" in given:
        classes.append(given["label"])
    # A source that is not described yet has its label from an option if the schema says so.
    has_given_label = "label" in given or schema.numbered_classes or schema.dropped_label
    return from_the_suffixed_split_down(
        source, classes, holder_is_class=schema.labels_are_names and not has_given_label
    )


def from_the_suffixed_split_down(
    source: Source, classes: Collection[str] = (), holder_is_class: bool = False
) -> list[str]:
    """Returns the innermost folder that is a split with a suffixed name, and the folders below it.

    The list is empty if there is no such folder, or if any folder has a split's usual name. The
    input folder itself is often called `test-data` or `train_audio` without being a split. So it
    counts only if it is one of several inputs, or has one of LibriSpeech's names.

    Args:
        classes: The names that are known to be classes.
        holder_is_class: Whether the folder that holds the source directly is its class.
    """
    if any(splits.from_folder(name) and name not in classes for name in source.lineage):
        return []
    folders = source.folders
    root_counts = source.root_is_one_of_several or _LIBRISPEECH.fullmatch(source.root)
    first = 0 if root_counts and len(folders) > 1 else 1
    stop = len(folders) - 1 if holder_is_class else len(folders)
    for depth in reversed(range(first, stop)):
        if splits.is_suffixed(folders[depth]) and folders[depth] not in classes:
            return list(folders[depth:])
    return []
