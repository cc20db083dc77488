"""A program written for the release finds its names, arguments, flags and JSON fields."""

import importlib
import json
import sys

import pytest

import beam_jobs
from tests.outputs import command, manifest
from tests.release import surface, values
from tests.release.cases import CASES, FORMAT1, JOB_CLASSES, printed_json
from tests.release.values import assert_same, expected

RELEASE = json.loads(surface.SNAPSHOT.read_text())


@pytest.fixture(scope="module")
def python_objects():
    return surface.python_objects()


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return surface.json_outputs(tmp_path_factory.mktemp("outputs"))


@pytest.mark.parametrize("name", RELEASE["modules"])
def test_exported_names(name):
    assert {*RELEASE["modules"][name]} <= {*surface.exported(name)}
    module = importlib.import_module(name)
    package = importlib.import_module(name.partition(".")[0])
    for export in RELEASE["modules"][name]:
        assert getattr(module, export) is getattr(package, export)


@pytest.mark.parametrize(("job", "name"), JOB_CLASSES.items())
def test_a_jobs_module_has_its_class(job, name):
    assert getattr(importlib.import_module(f"beam_jobs.{job}"), name) is getattr(beam_jobs, name)


@pytest.mark.parametrize("name", RELEASE["python"])
def test_signatures_and_members(name, python_objects):
    assert surface.object_faults(RELEASE["python"][name], python_objects[name]) == []


@pytest.mark.parametrize("name", RELEASE["flags"])
def test_flags(name):
    flags = surface.flags() if name == "shardmill" else surface.flags(name)
    assert surface.flag_faults(RELEASE["flags"][name], flags) == []


def test_views_and_statistics_whose_choices_the_help_gives_in_words(tmp_path):
    views = ["all", "first_half", "second_half", "frames", "segments"]
    stats = ["mean", "std", "min", "max", "x3", "std_all", "top5"]
    paths = ["--input", CASES["yt8m"].folder / "in", "--output", tmp_path / "data"]
    summary = printed_json(
        "yt8m", *paths, "--dry-run", "--views", *views, "--stats", ",".join(stats)
    )
    assert {f"train/{view}" for view in views[:4]} <= {*summary["splits"]}


@pytest.mark.parametrize("job", RELEASE["defaults"])
def test_what_a_job_does_by_default(job, outputs):
    defaults = surface.defaults(outputs[f"{job} manifest"])
    assert_same(defaults, RELEASE["defaults"][job], 0, may_add_keys=True)
    assert {*defaults["splits"]} == {*RELEASE["defaults"][job]["splits"]}


@pytest.mark.parametrize("name", RELEASE["json"])
def test_json_fields(name, outputs):
    assert surface.missing_fields(RELEASE["json"][name], surface.json_fields(outputs[name])) == []


def test_statuses(outputs):
    assert {name: outputs[name]["status"] for name in RELEASE["statuses"]} == RELEASE["statuses"]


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
