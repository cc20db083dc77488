"""Runs one stage as a Beam pipeline on any runner, for a command that is not a job.

For example:

    with stage_runner(beam_args, [path]) as runner, editing(folder) as (manifest, lease):
        folder.open_staging()
        result = runner.run(stage, state, Result)
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from apache_beam.options.pipeline_options import PipelineOptions, TypeOptions

from beam_jobs.launch import host_process
from beam_jobs.launch.execution import PipelineLauncher
from beam_jobs.launch.progress import Progress
from beam_jobs.runners import beam_options, local, remote, shipping
from beam_jobs.runners.dask.runner import DaskRunner
from schemas.errors import UsageError
from shardmill.storage import retries
from transforms import tasks
from transforms.io import s3_options
from transforms.pipeline import RunStage
from transforms.staging.control import RunControl

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class StageRunner:
    """Runs stages on the runner that Beam's options name. `stage_runner` makes one."""

    options: PipelineOptions
    progress: Progress
    workers: int | None
    may_fork: bool

    def run(self, stage: tasks.Stage[Any, _Result], state: Any, kind: type[_Result]) -> _Result:
        """Runs the stage, and returns what its `combine` gives. The staging folder must be open.

        Args:
            stage: The stage. It is pickled, and its class must be one that the workers can import.
            state: The stage's input. Each task gets a copy, so anything that grows with the data
                set belongs in a `StagedValue`.
            kind: The class of the result, which is a dataclass that `stage_value` could store.
        """
        control, notice = RunControl(stage.staging), self.progress.notice
        control.claim()
        options = self.options
        with contextlib.ExitStack() as stack:
            runner = None
            if beam_options.is_direct(options):
                size = sum(task.weight for task in stage.list_tasks(state))
                engine = local.LocalEngine.choose(self.workers, size, self.may_fork, options)
                if engine.notice:
                    notice(engine.notice)
                options.view_as(TypeOptions).pipeline_type_check = False
                options = options.view_as(local.RememberingOptions)
                runner = stack.enter_context(engine.runner())
            elif beam_options.is_dask(options):
                runner = DaskRunner(self.workers, notice)
                runner.files.add_staging(stage.staging)
            else:
                # Shipping and submitting change the options, and a command may run another stage.
                options = copy.deepcopy(options)
                remote.check(options, notice)
                stack.enter_context(shipping.shipped(options, notice))
            step = type(stage).__name__ >> RunStage(stage)
            bars = [stage.progress_name] if stage.progress_name else []
            PipelineLauncher(options, control, self.progress, kind).run(runner, state, [step], bars)
        return control.collect(kind)


@contextlib.contextmanager
def stage_runner(
    beam_args: Sequence[str],
    paths: Sequence[str],
    *,
    workers: int | None = None,
    quiet: bool = True,
    runner_option: Sequence[str] = (),
    own_flags: Sequence[str] = (),
) -> Iterator[StageRunner]:
    """Checks Beam's options, and yields a runner of stages.

    Do all of a command's work inside the block, where Beam's `--s3_*` options apply.

    Args:
        beam_args: The flags for Beam, such as `["--runner=FlinkRunner"]`.
        paths: The files and folders that the workers must see.
        workers, quiet, runner_option: The values of the flags that a job has too.
        own_flags: The command's flags, of which one is suggested in place of an unknown flag.
    """
    if workers is not None and workers < 1:
        raise UsageError(f"--workers must be at least 1, not {workers}.")
    with host_process.as_guest():
        options = beam_options.parse_for_command(beam_args, runner_option, paths, own_flags)
        if beam_options.is_template(options):
            raise UsageError("--template_location is only for jobs. This command runs at once.")
        progress = Progress(quiet)
        with (
            s3_options.configured(options.get_all_options(drop_default=True)),
            retries.waiting(progress.notice),
        ):
            yield StageRunner(options, progress, workers, local.may_fork())
