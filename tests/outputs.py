"""Run jobs and commands, and read what they wrote with stock TensorFlow."""

import dataclasses
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from schemas.dataset import Schema
from transforms.decode.loop import DecodeLoop
from transforms.decode.stage import RejectLimit
from transforms.decode.tally import Planned
from transforms.elements.decoding import divide_unit
from transforms.io.ledger import Ledger, describe_reject
from transforms.io.packed.pieces import Piece
from transforms.io.units import Unit, into_units
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging
from transforms.staging.values import PendingFiles
from transforms.tasks import run_here

SHARDMILL = str(Path(sys.executable).with_name("shardmill"))


def run_stage_here(stage, state, kind):
    """Runs the stage of `remove` or `compact` without starting Beam."""
    RunControl(stage.staging).claim()
    return run_here(stage, state)


def command(*arguments, program=(SHARDMILL,), status=0, **options):
    """Runs a real process, and checks its exit status and that it printed no traceback."""
    done = subprocess.run(
        [*program, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def python(code, *arguments, **options):
    return command(*arguments, program=(sys.executable, "-c", code), **options).stdout


def manifest(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads((folder / "manifest.json").read_text(), parse_constant=refuse)


def shards(folder, split):
    return [folder / shard["path"] for shard in manifest(folder)["splits"][split]["shards"]]


def serialized(paths):
    compression = "GZIP" if str(paths[0]).endswith(".gz") else ""
    return list(tf.data.TFRecordDataset(list(map(str, paths)), compression).as_numpy_iterator())


def values_of(features):
    lists = {name: getattr(f, f.WhichOneof("kind")).value for name, f in features.feature.items()}
    return {n: list(v) if v and isinstance(v[0], bytes) else np.array(v) for n, v in lists.items()}


def stored(folder, split):
    records = serialized(shards(folder, split))
    return [values_of(tf.train.Example.FromString(record).features) for record in records]


def by_id(folder, split):
    records = stored(folder, split)
    named = {record["id"][0].decode(): record for record in records}
    assert len(named) == len(records)
    return named


def shard_hashes(folder):
    return {
        n: [s["sha256"] for s in split["shards"]] for n, split in manifest(folder)["splits"].items()
    }


def tree(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@dataclasses.dataclass
class Decoded:
    plan: object
    splits: dict
    ledger: Ledger
    unused: list

    @property
    def rejects(self):
        return [describe_reject(reject) for reject in self.ledger.rejects]

    @property
    def counts(self):
        return {name: len(records) for name, records in self.splits.items()}


def parts_of(unit, job):
    parts = divide_unit(unit, job)
    return (part.read(job.takes, None) if isinstance(part, Piece) else part for part in parts)


def regrouped(job, result, staging):
    """Runs the job's stage before decoding, if it has one, and returns the plan to decode."""
    files, plan = PendingFiles(staging), result.plan
    stage = job._regroup_stage(files, RejectLimit(math.inf), None)
    if stage is None:
        return plan
    units = files.add_value("units", into_units(plan.sources, ""), list[Unit])
    planned = Planned(files.add_value("schema", plan.schema, Schema), units)
    files.write()
    RunControl(staging).claim()
    planned = run_here(stage, planned)
    tally = planned.first_tally()
    result.ledger = Ledger(
        num_read=tally.read,
        skipped=tally.skipped,
        rejects=tally.first_rejects,
        rejected=tally.rejected,
        seen=tally.seen,
    )
    sources = [source for unit in planned.units.load() for source in unit.sources]
    return dataclasses.replace(plan, sources=sources, schema=planned.schema.load())


def decoded(job_class, source, **options):
    """Plans and decodes without a pipeline. The records are as they would be staged."""
    job = job_class(input=source, output="/nowhere", **options)
    result = Decoded(job.final_plan(), {}, Ledger(), [])
    with tempfile.TemporaryDirectory() as scratch:
        plan = regrouped(job, result, Staging(scratch))
        loop = DecodeLoop(plan.schema, result.ledger)
        for unit in into_units(plan.sources, ""):
            for part in parts_of(unit, job):
                result.unused += part.unused
                for batch in loop.run(job.final_batches, part.sources):
                    result.splits.setdefault(batch.split, []).extend(
                        {name: column[row] for name, column in batch.columns.items()}
                        for row in range(len(batch.origins))
                    )
    loop.finish(plan.sources)
    return result
