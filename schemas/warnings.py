"""Collects warnings about data whose records are each valid, but which looks wrong as a whole."""

import dataclasses
from collections.abc import Iterator

from schemas.errors import first_few

_EXAMPLES = 5


@dataclasses.dataclass(frozen=True)
class DataWarning:
    """A warning about the data. It stops a run only under `--strict`.

    A job may yield one from `records`, or pass one to `ledger.warn` in `decode`:

        yield DataWarning("gaps", "Some readings are missing. Check the sensor.", count=3)

    Attributes:
        code: One word for the kind of warning. `--allow CODE` makes `--strict` accept it.
        message: What was found, with examples and the remedy.
        count: How many things, such as records or files, the warning is about.
    """

    code: str
    message: str
    count: int = 1


@dataclasses.dataclass
class Finding:
    """All cases of one warning, merged.

    Attributes:
        code: The warning's code.
        count: The sum of the cases' counts.
        num_cases: How often the warning was given.
        examples: The message and the place of a few cases. They are the first in sorted order, so
            they do not depend on the order in which workers finish.
    """

    code: str
    count: int = 0
    num_cases: int = 0
    examples: list[tuple[str, str]] = dataclasses.field(default_factory=list)

    def add(self, other: "Finding") -> None:
        """Merges the cases of `other` into this finding."""
        self.count += other.count
        self.num_cases += other.num_cases
        self.examples = sorted({*self.examples, *other.examples})[:_EXAMPLES]

    def as_warning(self) -> DataWarning:
        """Returns one warning, in which each example message follows the places that gave it."""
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
    """Collects warnings as they come up, in memory that does not grow with the number of cases."""

    by_kind: dict[str, Finding] = dataclasses.field(default_factory=dict)

    def add(self, warning: DataWarning, place: str = "", kind: str = "") -> None:
        """Adds one case of a warning.

        Args:
            warning: The case. All cases with one code are merged into one warning.
            place: Where the case was found, such as a file's path.
            kind: Keeps cases with one code apart. Each kind becomes a warning of its own.
        """
        case = Finding(str(warning.code), int(warning.count), 1, [(str(warning.message), place)])
        self.update(Findings({f"{warning.code}/{kind}": case}))

    def update(self, other: "Findings") -> None:
        """Merges all cases of `other` into these findings."""
        for kind, finding in other.by_kind.items():
            self.by_kind.setdefault(kind, Finding(finding.code)).add(finding)

    def warnings(self) -> Iterator[DataWarning]:
        """Returns the merged warnings, sorted by code and kind."""
        return (finding.as_warning() for _, finding in sorted(self.by_kind.items()))
