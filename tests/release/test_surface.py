"""A program written for a release finds its names, arguments, flags and JSON fields."""

import importlib
import json
import sys

import pytest

import beam_jobs
from tests.outputs import command, manifest
from tests.release import surface, values
from tests.release.cases import CASES, FORMAT1, JOB_CLASSES, RELEASES, printed_json
from tests.release.values import assert_same, expected

RECORDS = {release: json.loads(release.surface_file.read_text()) for release in RELEASES}


def recorded(section):
    """Runs a test for each entry that a release has in this section of its record."""
    entries = [
        pytest.param(name, released, id=f"{release}-{name}")
        for release, record in RECORDS.items()
        for name, released in record[section].items()
    ]
    return pytest.mark.parametrize(("name", "released"), entries)


@pytest.fixture(scope="module")
def python_objects():
    return surface.python_objects(RELEASES[-1])


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return surface.json_outputs(tmp_path_factory.mktemp("outputs"), RELEASES[-1])


@recorded("modules")
def test_exported_names(name, released):
    assert {*released} <= {*surface.exported(name)}
    module = importlib.import_module(name)
    package = importlib.import_module(name.partition(".")[0])
    for export in released:
        assert getattr(module, export) is getattr(package, export)


@pytest.mark.parametrize(("job", "name"), JOB_CLASSES.items())
def test_a_jobs_module_has_its_class(job, name):
    assert getattr(importlib.import_module(f"beam_jobs.{job}"), name) is getattr(beam_jobs, name)


@recorded("python")
def test_signatures_and_members(name, released, python_objects):
    assert surface.object_faults(released, python_objects[name]) == []


@recorded("flags")
def test_flags(name, released):
    assert surface.flag_faults(released, surface.flags(name)) == []


def test_views_and_statistics_whose_choices_the_help_gives_in_words(tmp_path):
    views = ["all", "first_half", "second_half", "frames", "segments"]
    stats = ["mean", "std", "min", "max", "x3", "std_all", "top5"]
    paths = ["--input", CASES["yt8m"].folder / "in", "--output", tmp_path / "data"]
    summary = printed_json(
        "yt8m", *paths, "--dry-run", "--views", *views, "--stats", ",".join(stats)
    )
    assert {f"train/{view}" for view in views[:4]} <= {*summary["splits"]}


@recorded("defaults")
def test_what_a_job_does_by_default(name, released, outputs):
    defaults = surface.defaults(outputs[f"{name} manifest"])
    assert_same(defaults, released, 0, may_add_keys=True)
    assert {*defaults["splits"]} == {*released["splits"]}


@recorded("json")
def test_json_fields(name, released, outputs):
    assert surface.missing_fields(released, surface.json_fields(outputs[name])) == []


@recorded("statuses")
def test_statuses(name, released, outputs):
    assert outputs[name]["status"] == released


def test_run_by_name(tmp_path):
    case = CASES["har"]
    summary = beam_jobs.run("har", quiet=True, **case.arguments(case.copy(tmp_path / "copy")))
    assert isinstance(summary, beam_jobs.Summary)
    assert (summary.status, summary.splits["test"]["num_records"]) == ("unchanged", 2)


def test_the_releases_example_job_runs_as_a_command(tmp_path):
    case = CASES["accelerometer"]
    flags = ["--window", 4, "--holdout", "eval=0.3", "--json"]
    program = (sys.executable, FORMAT1 / "jobs" / "accelerometer_job.py")
    done = command("--input", case.folder / "in", "--output", tmp_path, *flags, program=program)
    assert json.loads(done.stdout)["status"] == "written"
    assert manifest(tmp_path)["classes"] == ["Jogging", "Walking"]
    assert_same(values.examples(tmp_path), expected(case)["examples"], 2e-5, may_add_keys=True)


def test_a_preprocessing_fn_written_for_the_release_runs(tmp_path):
    case = CASES["centred"]
    case.run(case.folder, output=tmp_path)
    assert_same(values.examples(tmp_path), expected(case)["examples"], 2e-5, may_add_keys=True)


@pytest.mark.parametrize(
    ("later", "faults"),
    [
        (lambda a, b=1, new=0, *, c=2, other=0: None, []),
        (lambda a=0, b=1, c=2, **rest: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, new=0, b=1, *, c=2: None, ["b has moved"]),
        (lambda a, *, b=1, c=2: None, ["b was POSITIONAL_OR_KEYWORD and is KEYWORD_ONLY"]),
        (lambda a, b=5, *, c=2: None, ["the default of b was 1 and is 5"]),
        (lambda a, b=1, *, c: None, ["the default of c was 2 and is gone"]),
        (lambda a, b=1, *, c=2, new: None, ["new is new and has no default"]),
    ],
)
def test_which_changes_of_a_signature_count(later, faults):
    released = surface.signature(lambda a, b=1, *, c=2: None)
    assert surface.signature_faults(released, surface.signature(later)) == faults
