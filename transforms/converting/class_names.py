"""Makes the names of classes acceptable to TFDS and Hugging Face datasets."""

from collections.abc import Sequence


def distinct_names(classes: Sequence[str]) -> list[str]:
    """Returns a name of its own for each class, which fits on one line.

    If two names are equal, Hugging Face refuses the data set, and TFDS drops all names. TFDS also
    strips its lines of names, and skips the empty ones. So a line break becomes a space, and a name
    that is empty or taken gets its label added, as in `Rock (7)`.
    """
    lines: dict[str, None] = {}
    originals = set(classes)  # an altered name must not take that of another class
    for label, name in enumerate(classes):
        line = " ".join(name.splitlines()).strip().encode(errors="backslashreplace").decode()
        while not line or line in lines or (line != name and line in originals):
            line = f"{line} ({label})".strip()
        lines[line] = None
    return list(lines)
