"""What the readers raise."""


class DataLossError(Exception):
    """A file is damaged. `record` counts from 0; `offset` is in uncompressed bytes."""

    def __init__(
        self, path: str, cause: str, record: int | None = None, offset: int | None = None
    ) -> None:
        super().__init__(path, cause, record, offset)
        self.path = path
        self.cause = cause
        self.record = record
        self.offset = offset

    def __str__(self) -> str:
        if self.record is None:
            return f"{self.path}: {self.cause}"
        return f"{self.path}: record {self.record} at offset {self.offset}: {self.cause}"


class TruncatedError(DataLossError):
    """A file ends too early: it was cut, or it is still being written."""


class ManifestError(ValueError):
    """A `manifest.json` that this release cannot read."""


class NewerFormatError(ManifestError):
    """A data set that a later release has written."""
