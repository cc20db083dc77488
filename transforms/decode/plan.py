"""What a job found in its input."""

import dataclasses
from collections.abc import Sequence

from schemas.dataset import Schema
from schemas.warnings import DataWarning
from transforms.io.sources import Source


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a job found in its input, without reading bulk data.

    Attributes:
        sources: What to decode, in an order that depends on the input alone.
        side_files: Other files that the records depend on, such as a list of classes.
        unused: Files that were found and are of no use to the job.
        max_records: No more input records than this can be read, where that is known.
        tables: The files behind `schema.tables`.
        parts: The files that the sources are cut from, where those are no files themselves. For
            `--append`, the job then plans only the sources that are new.
    """

    sources: Sequence[Source]
    schema: Schema
    side_files: Sequence[Source] = ()
    unused: Sequence[Source] = ()
    notices: Sequence[str] = ()
    max_records: int | None = None
    warnings: Sequence[DataWarning] = ()
    tables: Sequence[Source] = ()
    parts: Sequence[Source] = ()
