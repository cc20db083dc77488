"""The base of every job."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from beam_jobs.options import option
from beam_jobs.recipe import Recipe
from beam_jobs.summary import Summary
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError
from transforms.decode.batches import Batch
from transforms.decode.plan import Plan
from transforms.io.ledger import Ledger
from transforms.io.sources import Source

__all__ = ["Batch", "Job", "JobError", "Ledger", "Plan", "Schema", "Source", "UsageError", "option"]


class Job(Recipe):
    """A subclass sets `name`, adds its options as fields, and supplies `plan` and `decode`.

    `Recipe` has the options that all jobs share, and the methods that a job may override.
    """

    def run(self, beam_args: Sequence[str] = (), *, quiet: bool = False) -> Summary:
        """Runs the job and returns its summary. Raises `JobError` if it fails.

        Args:
            beam_args: Beam's own options, as on the command line.
            quiet: Print no progress and no notices.
        """
        from beam_jobs.launch.run import run_job

        return run_job(self, beam_args, quiet)

    @classmethod
    def main(cls) -> NoReturn:
        """Runs the job as a command, with the flags and exit statuses of the built-in jobs."""
        from beam_jobs.cli import as_process
        from beam_jobs.cli.job_command import job_command

        as_process(lambda: job_command(cls, sys.argv[1:]))
