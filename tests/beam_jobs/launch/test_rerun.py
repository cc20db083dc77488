"""What a rerun does, as a table."""

import dataclasses

import pytest

from beam_jobs import Feature, Har, JobError, Plan, Schema, Source, UsageError
from beam_jobs.launch.reruns.decision import RerunState, TableChanges, decide
from beam_jobs.launch.settings import CodeHashes, Settings
from beam_jobs.output.input_lists import InputFile
from shardmill.format.manifest import Manifest

SCHEMA = Schema.of([Feature("x")])
A, B, TABLE = (Source(name, f"/in/{name}", 10, 5.0, digest=name) for name in ("a", "b", "table"))
EDITED = dataclasses.replace(A, modified=6.0, digest="other")
TOUCHED, MOVED = dataclasses.replace(A, modified=6.0), dataclasses.replace(A, path="/moved/a")
ALIKE = dataclasses.replace(MOVED, digest="other")
REGROUPED = dataclasses.replace(MOVED, root="test")


def decided(previous, sources, side=(), schema=SCHEMA, code=None, state=None, **options):
    """Decides about `previous`, which has seen the file A. `state` sets fields of `RerunState`."""
    found = [
        InputFile(s.path, s.name, s.size, s.modified, role, s.lineage, s.digest)
        for role, own in (("data", sources), ("side", side))
        for s in own
    ]
    seen = decided(None, [A]).inputs if previous else []
    settings = Settings.of(Har(input="/in", output="/out", **options))
    settings = dataclasses.replace(settings, code=CodeHashes(code))
    plan = Plan(sources, schema, side)
    return decide(previous, plan, settings, RerunState(found, seen, **(state or {})))


def data_set():
    options = Har(input="/in", output="/out").recorded_options()
    content = {
        "format_version": 3,
        "job": "har",
        "options": options,
        "classes": None,
        "runs": [{"time": None, "splits": {}}],
        "history": [],
        "transform": {},
        "schema": SCHEMA.to_json(),
    }
    return Manifest("/out", content, {})


WRITE_A, KEEP, RELIST = ("write", [A]), ("keep", []), ("relist", [])
# What is found, and then what happens with no flag, with --overwrite and with --append.
CASES = {
    "unchanged": ({"sources": [A]}, KEEP, KEEP, KEEP),
    "other workers": ({"sources": [A], "workers": 7}, KEEP, KEEP, KEEP),
    "new": ({"sources": [A, B]}, "1 new input: /in/b", ("write", [A, B]), ("append", [B])),
    "gone": ({"sources": [B]}, "1 missing input: /in/a", ("write", [B]), ("append", [B])),
    "moved": ({"sources": [MOVED]}, RELIST, RELIST, RELIST),
    "touched": ({"sources": [TOUCHED]}, RELIST, RELIST, RELIST),
    "copied": ({"sources": [A, MOVED]}, "1 new input", ("write", [A, MOVED]), RELIST),
    "other folder": ({"sources": [REGROUPED]}, "1 new input", ("write", [REGROUPED]), RELIST),
    "alike": ({"sources": [ALIKE]}, "1 new input", ("write", [ALIKE]), ("append", [ALIKE])),
    "code": ({"sources": [A], "code": "x"}, "code changed", WRITE_A, "code changed"),
    "edited": ({"sources": [EDITED]}, "1 changed input", ("write", [EDITED]), "/in/a: changed"),
    "new side file": ({"sources": [A], "side": [TABLE]}, "1 new input", WRITE_A, "table is new"),
    "seed": ({"sources": [A], "seed": 1}, "--seed was 0", WRITE_A, "--seed was 0 and is now 1"),
    "shards": ({"sources": [A], "num_shards": 2}, "--num-shards was not set", WRITE_A, KEEP),
    "damage": ({"sources": [A], "state": {"damage": ["cut"]}}, "cut", WRITE_A, "cut. Rebuild"),
    "all too young": ({"sources": [], "state": {"young_paths": [B.path]}}, KEEP, KEEP, KEEP),
    "one too young": ({"sources": [A], "state": {"young_paths": [B.path]}}, KEEP, KEEP, KEEP),
    "features": (
        {"sources": [B], "schema": Schema.of([Feature("y")])},
        "1 new input",
        ("write", [B]),
        "differs from /out in x, y",
    ),
}


@pytest.mark.parametrize("flag", range(3), ids=["no flag", "overwrite", "append"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_rerun(case, flag):
    found, expected = case[0] | [{}, {"overwrite": True}, {"append": True}][flag], case[1 + flag]
    if isinstance(expected, str):
        with pytest.raises(JobError if flag else UsageError, match=expected):
            decided(data_set(), **found)
    else:
        decision = decided(data_set(), **found)
        assert (decision.action, list(decision.sources)) == expected


@pytest.mark.parametrize(
    ("previous", "options"), [(None, {}), (None, {"append": True}), (data_set(), {"force": True})]
)
def test_a_first_or_forced_run_writes_everything(previous, options):
    decision = decided(previous, [A], **options)
    assert (decision.action, decision.sources) == WRITE_A


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"append": True}])
def test_a_lost_index_asks_for_the_index_command_and_not_for_a_rebuild(options):
    with pytest.raises(JobError, match="shardmill index /out") as refusal:
        decided(data_set(), [A], state={"lost_indexes": ["indexes/a"]}, **options)
    assert "--overwrite" not in str(refusal.value)


def test_an_append_reads_a_file_again_that_a_new_row_admits_and_refuses_a_changed_row():
    def append(changes):
        return decided(data_set(), [A], state={"table_changes": changes}, append=True)

    decision = append(TableChanges(files_to_retry={A.path}))
    assert (decision.action, decision.sources) == ("append", [A])
    with pytest.raises(JobError, match="/in/a: the tables or lists say"):
        append(TableChanges(contradicted=[A.path]))
