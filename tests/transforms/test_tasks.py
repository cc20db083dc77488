"""An engine that doubles and drops elements never gets a data set published."""

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from beam_jobs import JobError
from tests.inputs import write_files, write_tar
from tests.words import Words, words
from transforms.io import units
from transforms.io.packed import archives
from transforms.spreading import OnePerKey

CLUSTER = ["--runner=tests.transforms.test_tasks.OneMachineCluster"]
FILES = {f"cat/{n}.txt": f"w{n}\n" for n in range(4)}


class OneMachineCluster(FnApiRunner):
    """Gets the graph that a cluster gets, with its shuffle of archives' parts."""


def doubled_and_dropped(keyed):
    """The second element becomes a copy of the first, so that the count stays right."""

    def spoil(pairs):
        pairs = sorted(pairs, key=lambda pair: pair[0])
        return [pairs[0], (pairs[1][0], pairs[0][1]), *pairs[2:]] if pairs[1:] else pairs

    return (
        keyed | beam.combiners.ToList() | beam.FlatMap(spoil).with_output_types(keyed.element_type)
    )


def run_with(monkeypatch, tmp_path, step, fault, packed):
    expand = OnePerKey.expand

    def faulty(self, keyed):
        is_step = step in keyed.producer.full_label
        return expand(self, fault(keyed) if is_step else keyed)

    monkeypatch.setattr(OnePerKey, "expand", faulty)
    monkeypatch.setattr(units, "UNIT_FILES", 1)
    monkeypatch.setattr(archives, "UNIT_MEMBERS", 1)
    source = write_tar(tmp_path / "a.tgz", FILES) if packed else write_files(tmp_path / "in", FILES)
    job = Words(input=source, output=tmp_path / "out", num_shards=4)
    job.run([*CLUSTER, "--environment_type=LOOPBACK"])


@pytest.mark.parametrize(
    ("step", "packed", "message"),
    [
        ("Decode/Units", False, "of 4 units of input, the runner lost 1"),
        (
            "Decode/DivideArchives",
            True,
            "of 5 units of input, the runner lost 1 and counted 1 too often",
        ),
        ("WriteShards/Tasks", False, "of 4 shards, the runner lost 1 and counted 1 too often"),
    ],
)
def test_a_lost_task_fails_the_run(monkeypatch, tmp_path, step, packed, message):
    with pytest.raises(JobError, match=message):
        run_with(monkeypatch, tmp_path, step, doubled_and_dropped, packed)
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_parts_that_are_sent_twice_count_once(monkeypatch, tmp_path):
    def twice(keyed):
        return keyed | beam.FlatMap(lambda e: [e, e]).with_output_types(keyed.element_type)

    run_with(monkeypatch, tmp_path, "", twice, packed=True)
    assert words(tmp_path / "out") == ["w0", "w1", "w2", "w3"]
