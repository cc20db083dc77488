"""Data that is sound record by record, and still looks wrong."""

import dataclasses
from collections.abc import Iterator

from schemas.errors import first_few

_EXAMPLES = 5


@dataclasses.dataclass(frozen=True)
class DataWarning:
    """
    Attributes:
        code: One word, by which `--allow` accepts it.
        message: What was found, with examples and the remedy.
        count: Of the things that it is about.
    """

    code: str
    message: str
    count: int = 1


@dataclasses.dataclass
class Finding:
    """All cases of one warning. `examples` has the first messages, each with its place."""

    code: str
    count: int = 0
    num_cases: int = 0
    examples: list[tuple[str, str]] = dataclasses.field(default_factory=list)

    def add(self, other: "Finding") -> None:
        self.count += other.count
        self.num_cases += other.num_cases
        self.examples = sorted({*self.examples, *other.examples})[:_EXAMPLES]

    def as_warning(self) -> DataWarning:
        places: dict[str, list[str]] = {}
        for message, place in self.examples:
            places.setdefault(message, []).extend(filter(None, [place]))
        total = self.num_cases if len(places) == 1 else None
        parts = (
            f"{first_few(own, total)}: {text}" if own else text for text, own in places.items()
        )
        return DataWarning(self.code, " ".join(parts), self.count)


@dataclasses.dataclass
class Findings:
    """Warnings as they come up, in the same room for any number of cases."""

    by_kind: dict[str, Finding] = dataclasses.field(default_factory=dict)

    def add(self, warning: DataWarning, place: str = "", kind: str = "") -> None:
        """Cases of one code make one warning, or one for each `kind`."""
        case = Finding(str(warning.code), int(warning.count), 1, [(str(warning.message), place)])
        self.update(Findings({f"{warning.code}/{kind}": case}))

    def update(self, other: "Findings") -> None:
        for kind, finding in other.by_kind.items():
            self.by_kind.setdefault(kind, Finding(finding.code)).add(finding)

    def warnings(self) -> Iterator[DataWarning]:
        return (finding.as_warning() for _, finding in sorted(self.by_kind.items()))
