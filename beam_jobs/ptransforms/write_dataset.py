"""`WriteDataset`: a pipeline's records through the jobs' own stages and publisher."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from beam_jobs.definition import JobDefinition
from beam_jobs.launch.execution import shared_temp_dir
from beam_jobs.launch.preparing import PreparedRun
from beam_jobs.launch.progress import Progress
from beam_jobs.output import locking
from beam_jobs.output.folder import OutputFolder
from beam_jobs.output.publishing import Intent, Publisher
from beam_jobs.registry import PIPELINE_JOB
from beam_jobs.review.quality_checks import last_runs_warnings
from beam_jobs.runners.dask.runner import shared_files_of
from schemas import float16
from schemas.dataset import Schema
from schemas.errors import UsageError, first_few
from schemas.options import option
from shardmill.locations import PathLike
from transforms.decode.decoder import Plan
from transforms.io import s3_options, storage
from transforms.io.sources import Source
from transforms.records.elements import Outputs, Rejecting, schema_of
from transforms.records.staging import PIPELINE, StageRecords
from transforms.staging.folder import Staging
from transforms.staging.values import store
from transforms.write.written import Outcome

# They are about input files, or about a run that shardmill launches itself.
_NOT_TAKEN = {"input", "sample", "min_age", "append", "dry_run", "workers", "runner_option"}


class _PipelineJob(JobDefinition):
    name = PIPELINE_JOB

    schema: Any = option(None, convert=lambda schema: schema, effect="none")

    def plan(self) -> Plan:
        return Plan([Source(PIPELINE, PIPELINE, 0)], self.schema)


class WriteDataset(Rejecting):
    """Analyzes, mixes, writes and publishes `(split, record)`. Gives the folder, once published.

    Args:
        schema: May be left out where the records come from our transforms, in the same form.
        options: The jobs' options for the output, such as `normalize` and `overwrite`.
    """

    def __init__(self, output: PathLike, schema: Schema | None = None, **options: Any) -> None:
        super().__init__()
        taken = {field.name for field in dataclasses.fields(JobDefinition)} - _NOT_TAKEN
        if wrong := sorted({*options} - taken):
            known = first_few(sorted(taken - {"output"}), limit=50)
            raise UsageError(f"WriteDataset takes no {first_few(wrong)}. Its options: {known}")
        given: dict[str, Any] = {"input": PIPELINE, "output": output, **options}
        self._job = _PipelineJob(**given)
        self._schema = schema
        self._has_limit = "max_bad_records" in options

    def expand(self, records: beam.PCollection) -> Any:
        if not records.is_bounded:
            raise UsageError("WriteDataset analyzes all records, so its input must be bounded.")
        job = dataclasses.replace(
            self._job, schema=schema_of(records, self._schema, "WriteDataset"), force=True
        )
        if self.keeps_rejects and not self._has_limit:
            job = dataclasses.replace(job, max_bad_records="100%")
        options, folder = records.pipeline.options, OutputFolder(job.output)
        staging = Staging(folder.staging)
        temp_dir, for_workers = shared_temp_dir(staging, options), shared_files_of(records.pipeline)
        with s3_options.configured(options.get_all_options(drop_default=True)):
            folder.check_is_ours()
            # Nothing could release a lock if the pipeline failed or was never run, so it is held
            # only now and to publish. The publisher refuses an output that changed in between.
            with locking.locked(job.output):
                if folder.previous(self._job.force) and not (job.overwrite or self._job.force):
                    raise UsageError(
                        f"{job.output} holds a data set. Pass overwrite=True to replace it."
                    )
                prepared = PreparedRun(job, folder, Progress(quiet=True))
                prepared.check_reference()
                folder.repair(prepared.replaced)
                folder.open_staging(())
                if for_workers:
                    for_workers.add_staging(staging)
                stages, intent = prepared.staged(staging)
                schema = store(staging, "schema", stages.schema, Schema)
                publisher = Publisher(
                    staging, folder, None, store(staging, "intent", intent, Intent)
                )
        decoded = records | StageRecords(staging, schema, stages.decoding, spills=bool(for_workers))
        outcome = stages.analyze_and_write(decoded, temp_dir)
        published = outcome | "Publish" >> beam.Map(_publish, publisher)
        if not self.keeps_rejects:
            return published
        return Outputs(published, published | "Rejected" >> beam.FlatMap(_rejects))


def _publish(outcome: Outcome, publisher: Publisher) -> str:
    with locking.locked(publisher.folder.path) as lease:
        manifest = dataclasses.replace(publisher, lease=lease).publish(outcome)
    for warning in last_runs_warnings(manifest.json):
        logging.getLogger("shardmill").warning("%s: %s", warning["code"], warning["message"])
    if manifest["options"]["dtype"] == "float16":
        for notice in float16.notices_of(manifest):
            logging.getLogger("shardmill").warning(notice)
    return publisher.folder.path


def _rejects(output: str) -> Iterator[Any]:
    manifest = OutputFolder(output).manifest()
    if manifest and manifest["rejected"]["path"]:
        with storage.open_read(manifest.locate(manifest["rejected"]["path"])) as file:
            yield from map(json.loads, file)
