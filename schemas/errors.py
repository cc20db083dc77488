"""The failures that a job expects. The command prints them without a traceback."""

from collections.abc import Iterable

# Every message that advises --overwrite or --force ends with this.
REBUILD_CAUTION = (
    "A rebuild keeps only the records of the files that are in --input then, and it computes the "
    "scaling anew."
)


class JobError(Exception):
    """The data is bad, or the run failed. The command exits with `exit_status`.

    try:
        beam_jobs.run("har", input="har.tar.gz", output="out/har")
    except beam_jobs.JobError as error:
        print(error)
    """

    exit_status = 1


class UsageError(JobError):
    """The options are wrong, or do not fit the input or the output folder."""

    exit_status = 2


class UnknownOutcomeError(JobError):
    """The store stopped answering at the commit, so either data set may be the published one."""

    exit_status = 3


class BadRecord(Exception):
    """Says that one record cannot be used. `--max-bad-records` decides whether the job goes on.

        yield BadRecord("too few columns", f"{len(cells)} of 6", place=f"line {number}")

    Args:
        reason: The kind of fault in a few words. Rejects are counted by it.
        detail: What exactly was found.
        place: Where in the file, such as `line 3, column 17`.
    """

    def __init__(self, reason: str, detail: str = "", place: str = "") -> None:
        super().__init__(reason, detail, place)
        self.reason = reason
        self.detail = detail
        self.place = place

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.place, self.reason, self.detail)))


def hidden_rest(damage: object) -> JobError:
    """Returns the error for damage after which the rest of a file cannot be read or counted."""
    return JobError(
        f"{damage}\nThis hides the rest of the file, so the loss cannot be counted and "
        "--max-bad-records does not cover it. Replace the file, or take it out of the input."
    )


def first_few(names: Iterable[object], total: int | None = None, limit: int = 5) -> str:
    """Lists names for a message, as in `a, b, c and 12 more`. `total` counts unlisted names too."""
    listed = [str(name) for name in names]
    shown = listed[:limit]
    more = (len(listed) if total is None else total) - len(shown)
    return (", ".join(shown) or "none") + (f" and {more:,} more" if more > 0 else "")


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun, as in `1 file` or `2,000 files`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
