"""`ReadRecords`: any job as a source."""

import dataclasses
import logging
from typing import Any

from beam_jobs import registry
from beam_jobs.definition import JobDefinition
from beam_jobs.launch.planning import complete_plan
from beam_jobs.runners.dask.runner import shared_files_of
from schemas.errors import JobError, UsageError, first_few
from transforms.io import s3_options
from transforms.io.units import into_units
from transforms.records.decoding import DecodeRecords
from transforms.records.elements import Outputs, Rejecting

_NO_OUTPUT = "/dev/null"  # a job must have one, to leave it out of its input


class ReadRecords(Rejecting):
    """Gives `(split, record)` as a job decodes them, before any analysis or scaling.

    Args:
        job: A built-in job's name, or a job's class.
        options: `input`, and those of the job's options that say what its records are.
    """

    def __init__(self, job: str | type[JobDefinition], **options: Any) -> None:
        super().__init__()
        job_class = registry.job_class(job) if isinstance(job, str) else job
        shared = {*dataclasses.fields(JobDefinition)} & {*dataclasses.fields(job_class)}
        if wrong := sorted({f.name for f in shared} & {*options} - {"input", "sample"}):
            raise UsageError(
                f"{type(self).__name__} only reads, so it takes no {first_few(wrong)}. Options of the "
                "output go to WriteDataset, and .with_rejected() gives the bad records."
            )
        self._job = job_class(output=_NO_OUTPUT, **options)

    def expand(self, begin: Any) -> Any:
        return self.outputs(*self._decoded(begin, checks_whole=True))

    def _decoded(self, begin: Any, checks_whole: bool) -> Outputs:
        job = self._job
        with s3_options.configured(begin.pipeline.options.get_all_options(drop_default=True)):
            plan = complete_plan(job, None, None)
        for notice in (*plan.notices, *(warning.message for warning in plan.warnings)):
            logging.getLogger("shardmill").warning(notice)
        if not plan.sources:
            raise JobError(f"{first_few(job.input)}: there is no input that this job can use.")
        if for_workers := shared_files_of(begin.pipeline):
            for_workers.add_inputs((*plan.sources, *plan.parts))
        units = into_units(plan.sources, "")
        decode = DecodeRecords(job, units, plan.schema, self.keeps_rejects, checks_whole)
        return Outputs(*(begin | decode))
