"""What a rerun does, as a table."""

import dataclasses

import pytest

from beam_jobs import Feature, Har, JobError, Plan, Schema, Source, UsageError
from beam_jobs.launch.reruns.decision import RerunState, decide
from beam_jobs.launch.reruns.provenance import Code
from beam_jobs.output.input_lists import InputFile
from shardmill.format.manifest import Manifest

SCHEMA = Schema.of([Feature("x")])
A, B, TABLE = (Source(name, f"/in/{name}", 10, 5.0, digest=name) for name in ("a", "b", "table"))
EDITED = dataclasses.replace(A, modified=6.0, digest="other")
TOUCHED, MOVED = dataclasses.replace(A, modified=6.0), dataclasses.replace(A, path="/moved/a")
ALIKE = dataclasses.replace(MOVED, digest="other")
REGROUPED = dataclasses.replace(MOVED, root="test")


def decided(previous, sources, side=(), schema=SCHEMA, code=None, damage=(), **options):
    found = [
        InputFile(s.path, s.name, s.size, s.modified, role, s.lineage, s.digest)
        for role, own in (("data", sources), ("side", side))
        for s in own
    ]
    held = decided(None, [A]).inputs if previous else []
    evidence = RerunState(Code(code), found, held, damage=damage)
    return decide(
        previous, Plan(sources, schema, side), Har(input="/in", output="/out", **options), evidence
    )


def data_set():
    options = Har(input="/in", output="/out").recorded_options()
    content = {
        "job": "har",
        "options": options,
        "classes": None,
        "runs": [{}],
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
    "damage": ({"sources": [A], "damage": ["cut"]}, "cut", WRITE_A, "cut. Rebuild"),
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
