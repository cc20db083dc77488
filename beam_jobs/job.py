"""The base class of every job."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from beam_jobs.definition import JobDefinition
from beam_jobs.runners import process_settings
from beam_jobs.summary import Summary
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError
from schemas.options import option
from transforms.decode.decoder import Batch, Plan
from transforms.io.ledger import Ledger
from transforms.io.sources import Source

if TYPE_CHECKING:
    from transforms.front_end import FrontEnd

__all__ = ["Batch", "Job", "JobError", "Ledger", "Plan", "Schema", "Source", "UsageError", "option"]


class Job(JobDefinition):
    """A job that plans its input and decodes it in batches. `FileJob` is the simpler base.

    A subclass sets `name`, adds its options as fields, and supplies `plan` and `decode`.
    `JobDefinition` has the options that all jobs share, and the methods that a job may override.

        summary = MyJob(input="raw", output="out/mine", normalize="zscore").run()
    """

    def run(self, beam_args: Sequence[str] = (), *, quiet: bool = False) -> Summary:
        """Runs the job and returns its summary. Raises `JobError` if it fails.

        Args:
            beam_args: Beam's own options, as on the command line.
            quiet: Print no progress and no notices.
        """
        with process_settings.objects_kept():
            from beam_jobs.launch.run import run_job

        return run_job(self, beam_args, quiet)

    def front_end(self, schema: Schema, split: str) -> "FrontEnd":
        """Returns the TensorFlow decoding that `serving_module` puts in front of the transform.

        By default nothing is decoded, and the module takes the features as `decode` gives them.

        Args:
            schema: The schema of the data set.
            split: The split whose records the module is to make.
        """
        from transforms.front_end import as_staged

        inputs = schema.transform_inputs
        return as_staged(f for name, f in schema.features(split).items() if name in inputs)

    @classmethod
    def main(cls) -> NoReturn:
        """Runs the job as a command, with the flags and exit statuses of the built-in jobs.

        if __name__ == "__main__":
            MyJob.main()
        """
        from beam_jobs.cli import as_process
        from beam_jobs.cli.job_command import job_command

        as_process(lambda: job_command(cls, sys.argv[1:]))
