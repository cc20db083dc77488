"""The data sets that the releases wrote, and how to run their jobs again on a copy.

Each has a folder in `format1/` or `format2/` that holds:

    data/              the data set, whose paths start with the case's `neutral_path`
    in/                the input that it was made from
    side/              files that options name
    more/              a second batch of input, laid out like in/
    expected.json.gz   what the release read, served and appended
"""

import contextlib
import dataclasses
import functools
import gzip
import hashlib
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

MODIFIED = 1_700_000_000  # of every input. Git keeps no times, so each copy gets it anew.

JOB_CLASSES = {"yt8m": "Yt8m", "har": "Har", "audio": "Audio", "sentinel2": "Sentinel2"}


@dataclasses.dataclass(frozen=True)
class Release:
    """`neutral_root` stands in the committed data sets for the folder that held their cases."""

    version: str
    commit: str
    format: int
    neutral_root: str

    def __str__(self):
        return self.version

    @property
    def folder(self):
        return Path(__file__).parent / f"format{self.format}"

    @property
    def surface_file(self):
        return Path(__file__).parent / f"surface{self.format}.json"

    @property
    def cases(self):
        return {case.name: case for case in ALL_CASES if case.release == self}


FIRST = Release("0.1.0", "f4c4b88", 1, "/data")
SECOND = Release("0.2.0", "dbcba24", 2, "/srv")
RELEASES = (FIRST, SECOND)


@dataclasses.dataclass(frozen=True)
class Case:
    """A job with its options, and the data set that a release made with them.

    Attributes:
        job: A built-in job, a job in the release's `jobs/`, or "pipeline" for the function in
            `jobs/pipelines.py` that has the case's name.
        files: The options that name a file, relative to the case's folder.
        appends: Whether the case has a second batch of input in `more/`.
        appended_input: The path that the data set's second run added, if it had one.
        tolerance: How far computed floats may be from the release's. Other library versions and
            processors round differently.
        is_exact: Whether the shards hold no float that a processor could round differently.
    """

    name: str
    job: str
    options: dict
    files: dict = dataclasses.field(default_factory=dict)
    appends: bool = True
    appended_input: str | None = None
    tolerance: float = 2e-5
    is_exact: bool = False
    release: Release = FIRST

    def __str__(self):
        return f"format{self.release.format}-{self.name}"

    @property
    def folder(self):
        return self.release.folder / self.name

    @property
    def data(self):
        return self.folder / "data"

    @property
    def neutral_path(self):
        return f"{self.release.neutral_root}/{self.name}"

    @property
    def is_built_in(self):
        return self.job in JOB_CLASSES

    @property
    def is_pipeline(self):
        return self.job == "pipeline"

    @property
    def job_class(self):
        if self.is_built_in:
            return getattr(beam_jobs, JOB_CLASSES[self.job])
        return getattr(own_module(self.release, f"{self.job}_job"), self.job.capitalize())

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

    def write(self, root):
        """Makes `root/data` from the inputs in `root`, in as many runs as the release took."""
        set_times(root)
        if self.is_pipeline:
            getattr(own_module(self.release, "pipelines"), self.name)(root / "data")
            return
        if self.appended_input:
            held_back = (root / self.appended_input).rename(root / "held back")
            self.run(root)
            held_back.rename(root / self.appended_input)
        self.run(root, append=(root / "data").exists())

    def copy(self, root):
        """The case as it would be if the release had run in `root`."""
        shutil.copytree(self.folder, root)
        set_times(root)
        rewrite_paths(root / "data", self.neutral_path, str(root))
        return root


_SMALL_HAR = {"steps": 4, "step_size": 6, "classes": ["sit", "walk", "bike"]}

_SMALL_AUDIO = {"sample_rate": 1000, "duration": 0.064, "frame_length": 16, "frame_step": 16}

_FIRST_CASES = (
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
        _SMALL_AUDIO | {"windows": True, "holdout": ["eval=0.3"], "num_shards": 2},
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

_SECOND_CASES = (
    Case(
        "yt8m",
        "yt8m",
        {
            "views": ["all", "first_half", "frames"],
            "stats": ["mean", "std", "top2"],
            "normalize": "zscore",
            "dtype": "float16",
            "num_shards": 2,
        },
        {"vocabulary": "side/vocabulary.csv"},
        tolerance=1e-3,  # one step between halves
    ),
    Case(
        "preprocess",
        "yt8m",
        {"views": ["all"], "normalize": "minmax", "compression": "none"},
        {"preprocess": "side/step.py"},
    ),
    # Each batch is an archive with a bad record in it.
    Case(
        "nightly",
        "har",
        _SMALL_HAR | {"max_bad_records": 2, "num_shards": 2, "seed": 7},
        appended_input="in/second.tar.gz",
    ),
    Case(
        "speakers",
        "audio",
        _SMALL_AUDIO
        | {
            "representation": "mel",
            "mels": 4,
            "columns": ["label=word", "group=speaker", "room=room"],
            "assign": ["test=dee"],
            "holdout": ["eval=0.3"],
            "normalize": "percentile",
            "percentiles": [10, 90],
            "clip": True,
        },
        {"metadata": "side/clips.csv"},
        tolerance=1e-4,
    ),
    # The bands are stored as integers, so here it is the reader that clips.
    Case(
        "folds",
        "sentinel2",
        {"fold": "all", "normalize": "minmax", "clip": True, "per_channel": True},
        is_exact=True,
    ),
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
        is_exact=True,
    ),
    Case("accelerometer", "accelerometer", {"window": 4, "holdout": ["eval=0.3"]}),
    Case("blocks", "pipeline", {}, appends=False, is_exact=True),
)

ALL_CASES = (*_FIRST_CASES, *(dataclasses.replace(case, release=SECOND) for case in _SECOND_CASES))

# Tests elsewhere use the first release's data sets as ready-made input.
FORMAT1 = FIRST.folder
CASES = FIRST.cases


@functools.cache
def own_module(release, name):
    """Imports a program that was written for the release, from its `jobs/`."""
    path = release.folder / "jobs" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"format{release.format}_{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def set_times(root):
    for part in ("in", "side", "more"):
        for path in (root / part).rglob("*"):
            os.utime(path, (MODIFIED, MODIFIED))


def rewrite_paths(data, old, new):
    """Replaces the folder `old` by `new` in the manifest and in the lists of rejects and inputs.

    The sizes and hashes that depend on those paths are worked out here as the manual defines
    them, and not by the code under test. The fingerprints keep their paths, as they do when a
    user moves the input.
    """

    def moved(text):
        return text.replace(f'"{old}/', f'"{new}/')

    content = json.loads(moved(json.dumps(manifest(data))))
    if name := content["rejected"]["path"]:
        lines = moved((data / name).read_text()).encode().splitlines(keepends=True)
        (data / name).write_bytes(b"".join(lines))
        # An append remembers the earlier list of rejects, which the present one starts with.
        earlier = [run["before"]["rejected"] for run in content.get("runs", [])[1:]]
        for entry in (content["rejected"], *earlier):
            listed = b"".join(lines[: entry["count"]])
            entry["num_bytes"] = len(listed)
            if "sha256" in entry:  # format 1 has none
                entry["sha256"] = hashlib.sha256(listed).hexdigest()
    if content["format_version"] >= 2:
        listed = data / content["contents"]["files"]["path"]
        text = moved(gzip.decompress(listed.read_bytes()).decode())
        packed = gzip.compress(text.encode(), mtime=0)
        sha256 = hashlib.sha256(packed).hexdigest()
        name = f"inputs-{sha256[:8]}.jsonl.gz"
        listed.rename(data / name).write_bytes(packed)
        content["contents"]["files"] = {"path": name, "num_bytes": len(packed), "sha256": sha256}
        rest = {key: value for key, value in content.items() if key != "checksum"}
        content["checksum"] = hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()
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
