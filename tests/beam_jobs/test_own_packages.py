import pytest

from tests.inputs import write_files
from tests.outputs import python

STEPS = {
    "path": "sys.path.insert(0, 'theirs')",
    "package": "import beam_jobs",
    "job": "import beam_jobs; assert beam_jobs.Har.name == 'har'",
    "theirs": "import schemas, transforms; assert transforms.MINE and schemas.MINE",
}


@pytest.mark.parametrize(
    "order", ["package path job theirs", "job path theirs", "path theirs job", "path job theirs"]
)
def test_a_users_modules_and_ours_live_side_by_side(tmp_path, order):
    files = {"transforms.py": "MINE = 1", "schemas/__init__.py": "MINE = 1"}
    write_files(tmp_path / "theirs", files)
    lines = [
        "import builtins, sys",
        "original = builtins.__import__",
        *map(STEPS.get, order.split()),
    ]
    lines.append("print(beam_jobs.Sentinel2.name, builtins.__import__ is original)")
    assert python("\n".join(lines), cwd=tmp_path) == "sentinel2 True\n"


@pytest.mark.parametrize("first", ["import beam_jobs.har", "import transforms.io.sources"])
def test_the_plain_names_give_the_same_modules(tmp_path, first):
    code = f"""{first}
import beam_jobs, schemas.errors
from transforms.io.sources import Source
print(Source is beam_jobs.Source, schemas.errors.JobError is beam_jobs.JobError)
"""
    assert python(code, cwd=tmp_path) == "True True\n"
