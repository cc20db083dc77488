"""The exceptions that the readers raise."""


class DataLossError(Exception):
    """A file is damaged or missing, or it does not match the manifest.

    Each argument is also an attribute.

    Args:
        path: The path or URL of the file.
        cause: What is wrong with the file.
        record: The number of the damaged record, counted from 0, if it is known.
        offset: Where that record starts, in uncompressed bytes.

    Example:
        try:
            records = list(shardmill.iter_records("events.tfrecord"))
        except shardmill.DataLossError as error:
            print(error.path, error.record, error.cause)
    """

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
    """A file ends too early, because it was cut or is still being written."""


class ManifestError(ValueError):
    """A `manifest.json` is malformed, or has a format that this release cannot read.

    Example:
        try:
            manifest = shardmill.read_manifest("out/har")
        except shardmill.ManifestError as error:
            print(error)
    """


class NewerFormatError(ManifestError):
    """A later release has written the data set, in a format that this release does not know."""


class VersionError(ValueError):
    """A data set never had the version that was asked for, or does not keep it any more.

    Example:
        try:
            manifest = shardmill.read_manifest("out/har", version=3)
        except shardmill.VersionError as error:
            print(error)
    """
