"""`--name-pattern`: fields in the names of files and of the folders above them."""

import functools
import re
import unicodedata

from schemas.errors import BadRecord

_PIECE = re.compile(r"\{([A-Za-z_]\w*)(?::([dw]))?\}|(\*)|([^{}*]+)|(.)", re.DOTALL)
_KINDS = {"": "[^/]+", "d": "[0-9]+", "w": r"[^\W_]+"}


def field_names(pattern: str) -> list[str]:
    """Raises `ValueError` if it is no pattern."""
    names = [name for name, *_ in _PIECE.findall(pattern) if name]
    if any(stray for *_, stray in _PIECE.findall(pattern)) or not names:
        raise ValueError(f"{pattern!r} is not a pattern such as {{label}}_{{group}}_{{take}}.wav")
    if len(set(names)) < len(names) or len(_PIECE.findall(pattern)) > 31:
        raise ValueError(f"{pattern!r} names a field twice, or has more than 31 parts")
    return names


def fields_of(pattern: str, path: str) -> dict[str, str]:
    """The pattern matches the end of the path. Without an extension of its own it ignores any."""
    *folders, name = unicodedata.normalize("NFC", path).split("/")[-1 - pattern.count("/") :]
    if "." not in pattern.rpartition("/")[2]:
        name = name.rpartition(".")[0] or name
    text = "/".join([*folders, name])
    shortest, longest = (_compiled(pattern, lazy).fullmatch(text) for lazy in ("?", ""))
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
def _compiled(pattern: str, lazy: str) -> re.Pattern[str]:
    parts = []
    for name, kind, star, literal, _ in _PIECE.findall(unicodedata.normalize("NFC", pattern)):
        if name:
            parts.append(f"(?P<{name}>{_KINDS[kind]}{lazy})")
        else:
            parts.append(f"[^/]*{lazy}" if star else re.escape(literal))
    return re.compile("".join(parts), re.IGNORECASE)
