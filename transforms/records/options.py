"""Parses the options that correct the inferred schema, and that give features their roles."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

ROLES = ("label", "labels", "id", "split", "group")
TYPES = {"float": "float32", "int": "int64", "string": "string"}


@dataclasses.dataclass(frozen=True)
class Choices:
    """What the options say about the features.

    Attributes:
        features: The features to keep. If it is empty, all are kept.
        shapes: The shape of a feature by its name, with None for a size that varies.
        dtypes: The dtype of a feature by its name.
        roles: The name of the feature that plays each role, such as `{"label": "class"}`.
    """

    features: Sequence[str]
    shapes: Mapping[str, tuple[int | None, ...]]
    dtypes: Mapping[str, str]
    roles: Mapping[str, str]

    @classmethod
    def parse(
        cls,
        features: Sequence[str],
        shape: Sequence[str],
        types: Sequence[str],
        columns: Sequence[str],
    ) -> "Choices":
        """Parses the values of the options with these names, or raises `ValueError`."""
        shapes = {}
        for name, sizes in _pairs(shape, "--shape", "NAME=SIZES, such as image=28,28").items():
            if not re.fullmatch(r"(-1|[1-9]\d*)(,[1-9]\d*)*", sizes):
                raise ValueError(
                    f"--shape: the sizes of {name!r} must be whole numbers from 1. Only the first "
                    "may be -1, for a length that varies."
                )
            shapes[name] = tuple(None if size == "-1" else int(size) for size in sizes.split(","))
        words = _pairs(types, "--types", "NAME=TYPE, such as price=float")
        if unknown := [word for word in words.values() if word not in TYPES]:
            raise ValueError(f"--types: {unknown[0]!r} is not one of {', '.join(TYPES)}")
        roles = _pairs(columns, "--columns", "ROLE=FEATURE, such as label=class")
        if unknown := [role for role in roles if role not in ROLES]:
            raise ValueError(f"--columns: {unknown[0]!r} is not one of {', '.join(ROLES)}")
        if "label" in roles and "labels" in roles:
            raise ValueError("give only one of --columns label= and --columns labels=")
        for role in ("label", "labels", "split"):
            if role in roles and list(roles.values()).count(roles[role]) > 1:
                raise ValueError(f"--columns: {roles[role]!r} is the {role}, and has another role")
        return cls(features, shapes, {name: TYPES[word] for name, word in words.items()}, roles)

    @property
    def wanted(self) -> frozenset[str]:
        """The features to read, which include those with a role. It is empty if all are read."""
        return frozenset([*self.features, *self.roles.values()] if self.features else ())

    @property
    def label(self) -> str | None:
        """The name of the feature that holds the label or the list of labels."""
        return self.roles.get("label") or self.roles.get("labels")


def joined_shapes(value: object) -> tuple[str, ...]:
    """Returns each `NAME=SIZES` of `--shape`. Other lists are split at every comma."""
    items = value if isinstance(value, list | tuple) else [value]
    joined = ",".join(map(str, items))
    parts = re.split(r",(?=[^,]*=)", joined)
    return tuple(re.sub(r"\s*,\s*", ",", part.strip()) for part in parts if part)


def _pairs(texts: Sequence[str], option: str, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise ValueError(f"{option}: {text!r} is not {form}")
        if name in pairs:
            raise ValueError(f"{option}: {name!r} is given twice")
        pairs[name] = value
    return pairs
