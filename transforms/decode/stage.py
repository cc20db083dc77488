"""The decode stage: every unit of input is staged, and the units' tallies are added up and checked.

It differs from the later stages in two ways. An archive turns into more units while it is read, so
the tasks are not all known at the start. And a bad input comes back as a `Tally` with a failure,
not as an exception, so that a runner does not retry it and the user sees the input's first fault.
"""

import collections
import copy
import dataclasses
import itertools
import math
import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from schemas import limits
from schemas.dataset import Schema
from schemas.errors import JobError, counted, first_few
from schemas.shared_options import SharedOptions
from schemas.warnings import DataWarning
from shardmill import storage
from transforms import kernels
from transforms.decode import fingerprints, removed, spare_cores
from transforms.decode.decoder import Decoder
from transforms.decode.fingerprints import Fingerprint
from transforms.decode.placement import check_rows
from transforms.decode.tally import Decoded, Planned, Tally
from transforms.decode.unit_staging import finished_tally, stage_unit
from transforms.io.ledger import describe_reject
from transforms.io.packed import pieces
from transforms.io.packed.archives import archive_units
from transforms.io.packed.known_members import KnownMembers
from transforms.io.packed.pieces import Piece
from transforms.io.units import Unit, part_id
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging, checksum, verify_checksum
from transforms.staging.values import stage_value
from transforms.tasks import check_each_once

PROGRESS_NAME = "decode"
_FILES_IN_A_CHUNK = 100_000  # the fingerprints of this many files are in memory at once


@dataclasses.dataclass(frozen=True)
class RejectLimit:
    """The value of `--max-bad-records`.

    Attributes:
        count: The number of bad records that is allowed, as far as planning can tell.
        share: The share of the records read that is allowed, if the option is a percentage.
    """

    count: float
    share: float | None = None

    @classmethod
    def of(cls, option: int | str, max_records: int | None) -> "RejectLimit":
        """Makes the limit from the option, and from `Plan.max_records` if that is known."""
        if isinstance(option, int):
            return cls(option)
        share = float(option.removesuffix("%")) / 100
        return cls(share * max_records if max_records else math.inf, share)

    def allows(self, rejected: int, read: int) -> bool:
        return rejected <= (self.count if self.share is None else self.share * read)

    def enforce(self, total: Tally) -> None:
        """Raises `JobError` if the tally has too many bad records, or was stopped for them."""
        rejected = total.rejected.total()
        if total.stopped or not self.allows(rejected, total.read):
            count = ("At least " if total.stopped else "") + counted(rejected, "bad record")
            verdict = (
                f"{count} among {total.read:,} read, and --max-bad-records is {self}. Nothing was "
                "published. Mend the input, or raise the limit to skip and list them."
            )
            raise JobError("\n".join([*map(describe_reject, total.first_rejects), verdict]))

    def __str__(self) -> str:
        return f"{self.count:.0f}" if self.share is None else f"{100 * self.share:g}%"


@dataclasses.dataclass(frozen=True)
class UnpackedUnit:
    """Members of a compressed archive that wait in staging for whichever worker decodes them.

    This small object crosses the shuffle in their place, so no runner has to carry their content.
    """

    id: str
    order: str
    weight: int
    path: str
    checksum: int

    @classmethod
    def write(cls, unit: Unit, staging: Staging) -> "UnpackedUnit":
        data, path = pickle.dumps(unit, protocol=5), staging.locate(staging.new_name("unpacked"))
        storage.write(path, data)
        return cls(unit.id, unit.order, unit.weight, path, checksum(data))

    def read(self) -> Unit:
        data = storage.read(self.path)
        verify_checksum(data, self.checksum, self.path)
        unit: Unit = pickle.loads(data)
        return unit


# What a worker may be handed. A tally in place of a unit says why an archive ended early.
Work = Unit | Piece | UnpackedUnit | Tally


@dataclasses.dataclass(frozen=True)
class Decode:
    """Takes a `Planned` run and gives a `Decoded` one.

    Attributes:
        decoder: The job.
        is_append: Whether the records join a data set. It is then no error if there are none.
        known_members: The archive members that this data set already has, which are passed over.
        removed_path: The staged list of what was removed from the data set, if anything was.
        has_archives: Whether any of the input is an archive.
        is_large: Whether the input is large enough to repay loading the Numba kernels.
        cores_per_unit: The cores that one unit may use. This is above 1 if there are fewer units
            than local workers.
        archive_threads: On one machine, this many threads decode a compressed archive's members
            beside the thread that reads it. With 0, the members go to any worker through staging.
    """

    staging: Staging
    settings: SharedOptions
    decoder: Decoder
    reject_limit: RejectLimit
    is_append: bool = False
    known_members: KnownMembers | None = None
    removed_path: str | None = None
    has_archives: bool = False
    is_large: bool = False
    cores_per_unit: int = 1
    archive_threads: int = 0

    def list_units(self, planned: Planned) -> list[Unit]:
        """Returns the planned units, the heaviest first."""
        units = planned.units.load()
        RunControl(self.staging).mark_stage_begun(PROGRESS_NAME, sum(u.weight for u in units))
        return sorted(units, key=lambda unit: -unit.weight)

    def divide_archive(self, unit: Unit) -> Iterator[Work]:
        """Yields the parts of an archive that can go to different workers, or else the unit.

        A plain tar or a ZIP is divided by its headers. A compressed tar can only be read from its
        start, so it is either unpacked into staging here, or left whole for `run_work`.
        """
        if not unit.sources[0].is_archive:
            yield unit
        elif archive_pieces := pieces.divided(unit):
            yield from archive_pieces
        elif self.archive_threads:
            yield unit
        else:
            for part in self._read_archive(unit):
                yield part if isinstance(part, Tally) else UnpackedUnit.write(part, self.staging)

    def run_work(self, work: Work, schema: Schema) -> Iterator[Tally]:
        """Stages what a worker was handed, and yields a tally for each unit in it."""
        if not isinstance(work, Unit) or not work.sources[0].is_archive:
            yield self.run_unit(work, schema)
            return
        running: collections.deque[tuple[Future[Tally], int]] = collections.deque()
        with storage.InheritingThreadPool(self.archive_threads) as pool:
            for part in self._read_archive(work):
                size = sum(source.size for source in part.sources) if isinstance(part, Unit) else 0
                running.append((pool.submit(self.run_unit, part, schema), size))
                # Reading waits while too many members are held in memory.
                while (
                    len(running) > self.archive_threads
                    or sum(size for _, size in running) > limits.MEMBER
                ):
                    yield running.popleft()[0].result()
            yield from (future.result() for future, _ in running)

    def run_unit(self, work: Work, schema: Schema) -> Tally:
        """Stages one unit, unless an earlier run has done so or this run was stopped."""
        if isinstance(work, Tally):
            return work
        control = RunControl(self.staging)
        if control.is_stopped():
            return Tally(stopped=True)
        tally = finished_tally(work.id, self.staging) or self._decode(work, schema)
        rejects = tally.rejected.total()
        if not tally.stopped:
            control.mark_task_done(PROGRESS_NAME, work.id, work.weight, rejects)
        if tally.stopped or rejects > self.reject_limit.count:  # the launcher watches their sum
            control.stop()
        return tally

    def finish(self, planned: Planned, total: Tally) -> Decoded:
        """Checks the sum of all tallies, and returns the state that the next stage takes."""
        control = RunControl(self.staging)
        with control.supervising(even_if_stopped=True):  # the tally says why the run was stopped
            total = planned.first_tally().add(total)
            self.check(total, _expected_ids(planned.units.load(), total.last_parts))
            decoded = self.complete(planned, total)
        control.mark_stage_ended(PROGRESS_NAME)
        return decoded

    def check(self, total: Tally, expected_ids: Sequence[str]) -> None:
        """Raises `JobError` unless what was decoded may become a data set."""
        if total.failures:
            raise JobError(min(total.failures).message)
        if not total.stopped:
            check_each_once(expected_ids, total.units, "units of input")
        self.reject_limit.enforce(total)
        if not total.splits and not self.is_append:
            lines = ["The input gave no records, so nothing was published."]
            lines += map(describe_reject, total.first_rejects)
            lines += [f"Skipped: {count:,} {reason}" for reason, count in total.skipped.items()]
            if count := total.notes[removed.FILES_LEFT_OUT]:
                lines.append(f"Left out: {count:,} {removed.FILES_LEFT_OUT}")
            lines += [warning.message for warning in total.findings.warnings()]
            if total.unused:
                lines.append(f"Not used: {first_few(total.unused, total.num_unused)}")
            raise JobError("\n".join(lines))

    def complete(self, planned: Planned, total: Tally) -> Decoded:
        """Adds what only the sum of all units shows: warnings, histograms and files' digests."""
        findings = copy.deepcopy(total.findings)
        for warning in whole_input_warnings(self.decoder, planned.schema.load(), total):
            findings.add(warning)
        of_files = (
            Fingerprint("file", file.digest, file.path, split)
            for file in total.whole_files()
            for split in sorted(file.splits)
            if file.digest
        )
        written = []
        while prints := list(itertools.islice(of_files, _FILES_IN_A_CHUNK)):
            written += fingerprints.write(self.staging, self.staging.new_name("files"), prints)
        total = dataclasses.replace(
            total,
            findings=findings,
            histograms=self.decoder.histograms_of(total.seen),
            fingerprints=[*total.fingerprints, *written],
        )
        return Decoded(planned.schema, stage_value(self.staging, "tally", total.in_order(), Tally))

    def _decode(self, work: Unit | Piece | UnpackedUnit, schema: Schema) -> Tally:
        try:
            if isinstance(work, Piece):
                unit = work.read(self.decoder.takes, self.known_members)
            else:
                unit = work.read() if isinstance(work, UnpackedUnit) else work
        except JobError as error:
            return Tally.of_failure(work.order, error)
        with kernels.used(self.is_large), spare_cores.granted(self.cores_per_unit):
            decode, seed = self.decoder.final_batches, self.settings.seed
            limit, left_out = self.reject_limit.count, removed.load(self.removed_path)
            return stage_unit(unit, decode, schema, self.staging, seed, limit, left_out)

    def _read_archive(self, archive: Unit) -> Iterator[Unit | Tally]:
        """Reads an archive from its start, and yields its members as units."""
        control = RunControl(self.staging)
        try:
            for unit in archive_units(archive, self.decoder.takes, self.known_members):
                if control.is_stopped():
                    yield Tally(stopped=True)
                    return
                yield unit
        except JobError as error:
            control.stop()
            yield Tally.of_failure(archive.order, error)


def id_of(work: Work) -> str:
    """Returns the key under which a piece of work crosses the shuffle."""
    return f"stopped {work.failures!a}" if isinstance(work, Tally) else work.id


def whole_input_warnings(decoder: Decoder, schema: Schema, total: Tally) -> list[DataWarning]:
    """Lets the job and the tables judge the whole input. Either may raise `JobError` instead."""
    warnings = list(decoder.check_decoded(total.seen) or ())
    if schema.tables:
        warnings += check_rows(schema.tables, total.seen)
    return warnings


def _expected_ids(units: Sequence[Unit], last_parts: Sequence[str]) -> list[str]:
    """Returns the ids that the tallies must have, with each archive replaced by its parts.

    The id of an archive's last part tells how many parts there are. If that part is missing, the
    archive's own id is expected, so that it counts as lost.
    """
    num_parts = {}
    for last_part in last_parts:
        archive_id, _, number = last_part.rpartition("-")
        num_parts[archive_id] = int(number) + 1
    expected = []
    for unit in units:
        if unit.id in num_parts:
            expected += [part_id(unit.id, number) for number in range(num_parts[unit.id])]
        else:
            expected.append(unit.id)
    return expected
