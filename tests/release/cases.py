"""The data sets in `format1/`, and how to run their jobs again on a copy.

Each has a folder that holds:

    data/              the data set, whose paths start with /data/<name>
    in/                the input that it was made from
    side/              files that options name
    more/              a second batch of input, laid out like in/
    expected.json.gz   what the release read, served and appended
"""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import json
import os
import shutil
import sys
from pathlib import Path

import beam_jobs
from beam_jobs.cli import main
from tests.outputs import manifest

FORMAT1 = Path(__file__).parent / "format1"
MODIFIED = 1_700_000_000  # of every input. Git keeps no times, so each copy gets it anew.

JOB_CLASSES = {"yt8m": "Yt8m", "har": "Har", "audio": "Audio", "sentinel2": "Sentinel2"}


@dataclasses.dataclass(frozen=True)
class Case:
    """`files` are the options that name a file, relative to the case's folder."""

    name: str
    job: str
    options: dict
    files: dict = dataclasses.field(default_factory=dict)
    appends: bool = True

    def __str__(self):
        return self.name

    @property
    def folder(self):
        return FORMAT1 / self.name

    @property
    def data(self):
        return self.folder / "data"

    @property
    def neutral_path(self):
        return f"/data/{self.name}"

    @property
    def is_built_in(self):
        return self.job in JOB_CLASSES

    @property
    def job_class(self):
        return getattr(beam_jobs, JOB_CLASSES[self.job]) if self.is_built_in else own_job(self.job)

    def arguments(self, root):
        files = {"input": "in", "output": "data", **self.files}
        return self.options | {name: root / path for name, path in files.items()}

    def flags(self, root):
        flags = []
        for name, value in self.arguments(root).items():
            values = [] if value is True else value if isinstance(value, list) else [value]
            flags += [f"--{name.replace('_', '-')}", *values]
        return flags

    def run(self, root, **changed):
        return self.job_class(**self.arguments(root) | changed).run(quiet=True)

    def copy(self, root):
        """The case as it would be if the release had run in `root`."""
        shutil.copytree(self.folder, root)
        set_times(root)
        rewrite_paths(root / "data", self.neutral_path, str(root))
        return root


_SMALL_HAR = {"steps": 4, "step_size": 6, "classes": ["sit", "walk", "bike"]}

CASES = {
    case.name: case
    for case in (
        Case(
            "yt8m",
            "yt8m",
            {
                "views": ["all", "first_half", "frames"],
                "stats": ["mean", "std", "top2"],
                "normalize": "minmax",
                "num_shards": 2,
            },
            {"vocabulary": "side/vocabulary.csv"},
        ),
        Case("har", "har", _SMALL_HAR | {"holdout": ["eval=0.3"], "num_shards": 3, "seed": 7}),
        Case(
            "audio",
            "audio",
            {
                "sample_rate": 1000,
                "duration": 0.064,
                "frame_length": 16,
                "frame_step": 16,
                "windows": True,
                "holdout": ["eval=0.3"],
                "num_shards": 2,
            },
        ),
        Case("mtlcc", "sentinel2", {"normalize": "zscore", "per_channel": True, "num_shards": 2}),
        Case(
            "scenes",
            "sentinel2",
            {
                "tile_size": 6,
                "offset": ["2023=-1000", "2021=0"],
                "holdout": ["eval=0.3"],
                "holdout_block": 1,
            },
            {"label_raster": "side/labels.tif", "classes": "side/classes.txt"},
            appends=False,
        ),
        Case("accelerometer", "accelerometer", {"window": 4, "holdout": ["eval=0.3"]}),
        Case("centred", "centred", {"per_channel": True, "range": [0, 1]}),
        # Made by two runs, the second an append. Both had bad records.
        Case(
            "rejects",
            "har",
            _SMALL_HAR | {"max_bad_records": 2, "normalize": "zscore", "compression": "none"},
        ),
    )
}


@functools.cache
def own_job(name):
    spec = importlib.util.spec_from_file_location(f"{name}_job", FORMAT1 / f"jobs/{name}_job.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name.capitalize())


def set_times(root):
    for part in ("in", "side", "more"):
        for path in (root / part).rglob("*"):
            os.utime(path, (MODIFIED, MODIFIED))


def rewrite_paths(data, old, new):
    """In the manifest and in the list of rejects, whose size the manifest holds."""
    content = json.loads(json.dumps(manifest(data)).replace(f'"{old}/', f'"{new}/'))
    if name := content["rejected"]["path"]:
        rejects = (data / name).read_text().replace(f'"{old}/', f'"{new}/')
        content["rejected"]["num_bytes"] = (data / name).write_bytes(rejects.encode())
    (data / "manifest.json").write_text(json.dumps(content, indent=1) + "\n")


def add_second_batch(root, to="in"):
    shutil.copytree(root / "more", root / to, dirs_exist_ok=True)


def rejects(data):
    name = manifest(data)["rejected"]["path"]
    return [json.loads(line) for line in (data / name).read_text().splitlines()] if name else []


def printed(*arguments, status=0):
    """Runs `shardmill` in this process, and returns its stdout."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert main([str(argument) for argument in arguments]) == status
    return stdout.getvalue()


def printed_json(*arguments, status=0):
    return json.loads(printed(*arguments, "--json", status=status))
