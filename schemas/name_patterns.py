"""Reads fields from the names of files and of their folders, for `--name-pattern`."""

import functools
import re
import unicodedata

from schemas.errors import BadRecord

# A piece of a pattern is a field such as `{take}` or `{take:d}`, a `*`, literal text, or a stray
# brace. The groups are the field's name, the field's kind, the star, the text and the brace.
_PIECE = re.compile(r"\{([A-Za-z_]\w*)(?::([dw]))?\}|(\*)|([^{}*]+)|(.)", re.DOTALL)
_MAX_PIECES = 31

# A plain field matches anything within one name, `:d` digits, and `:w` letters and digits.
_KINDS = {"": "[^/]+", "d": "[0-9]+", "w": r"[^\W_]+"}


def field_names(pattern: str) -> list[str]:
    """Returns the names of a pattern's fields, and raises `ValueError` for an invalid pattern."""
    pieces = _PIECE.findall(pattern)
    names = [name for name, *_ in pieces if name]
    if any(stray for *_, stray in pieces) or not names:
        raise ValueError(f"{pattern!r} is not a pattern such as {{label}}_{{group}}_{{take}}.wav")
    if len(set(names)) < len(names) or len(pieces) > _MAX_PIECES:
        raise ValueError(f"{pattern!r} names a field twice, or has more than {_MAX_PIECES} parts")
    return names


def fields_of(pattern: str, path: str) -> dict[str, str]:
    """Returns the value of each field of the pattern in a file's path.

    The pattern is matched against the end of the path, in any letter case. A pattern without an
    extension ignores the file's extension. For example, `{label}/{take:d}` finds the label `dog`
    and the take `7` in `clips/dog/7.wav`.

    Raises:
        BadRecord: The path does not fit the pattern, or fits it in two ways.
    """
    *folders, name = unicodedata.normalize("NFC", path).split("/")[-1 - pattern.count("/") :]
    if "." not in pattern.rpartition("/")[2]:
        name = name.rpartition(".")[0] or name
    text = "/".join([*folders, name])
    # The name is ambiguous if lazy and greedy matching give a field different values.
    shortest = _compiled(pattern, is_lazy=True).fullmatch(text)
    longest = _compiled(pattern, is_lazy=False).fullmatch(text)
    if not shortest or not longest:
        raise BadRecord("name does not fit --name-pattern", f"{text!r} is not {pattern}")
    if unsure := [key for key, value in shortest.groupdict().items() if longest[key] != value]:
        key = unsure[0]
        raise BadRecord(
            "name fits --name-pattern in two ways",
            f"{key} may be {shortest[key]!r} or {longest[key]!r}. Narrow a field: {{{key}:d}} "
            f"takes digits, and {{{key}:w}} letters and digits",
        )
    return shortest.groupdict()


@functools.cache
def _compiled(pattern: str, is_lazy: bool) -> re.Pattern[str]:
    lazy = "?" if is_lazy else ""
    parts = []
    for name, kind, star, literal, _ in _PIECE.findall(unicodedata.normalize("NFC", pattern)):
        if name:
            parts.append(f"(?P<{name}>{_KINDS[kind]}{lazy})")
        else:
            parts.append(f"[^/]*{lazy}" if star else re.escape(literal))
    return re.compile("".join(parts), re.IGNORECASE)
