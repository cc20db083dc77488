"""Writes a release's data sets and its surface record. It runs only on that release's code:

    git worktree add ../release dbcba24 && cp -r tests/release ../release/tests/
    cd ../release && unshare --map-root-user --mount sh -c \\
        'mount -t tmpfs none /srv && python -m tests.release.make [CASE ... | surface]'

Format 2 has the inputs' paths in files that the manifest holds hashes of. So that the committed
bytes are the release's own, its cases are made in /srv, which the command above replaces with an
empty folder for this one process. Release 0.1.0, commit f4c4b88, needs no `unshare`: its cases are
made in a temporary folder, and their paths are rewritten.

Use this script to add a case. What is committed already stays as it is.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import beam_jobs
import shardmill
from tests import inputs
from tests.outputs import shards
from tests.release import surface, values
from tests.release.cases import (
    CASES,
    FIRST,
    RELEASES,
    add_second_batch,
    printed,
    printed_json,
    rewrite_paths,
    set_times,
)

# Each of these writes a case's inputs, and returns a raw input to serve.


def yt8m(root):
    names = "".join(f"{n},topic {n}\n" for n in range(5))
    inputs.write_files(root, {"side/vocabulary.csv": f"Index,Name\n{names}"})
    inputs.write_videos(root / "in/train0.tfrecord", 4)
    odd = [inputs.video("short", 6, 50, [0, 4]), inputs.video("unlabelled", 12, 51, [])]
    inputs.write_records(root / "in/train1.tfrecord.gz", odd, "GZIP")
    inputs.write_videos(root / "in/validate0.tfrecord", 2, first=10)
    inputs.write_videos(root / "more/train2.tfrecord", 3, first=20)
    inputs.write_videos(root / "more/test0.tfrecord", 1, first=30)
    return inputs.video("served", 13, 99)


def _har_line(seed):
    steps = np.zeros((4, 6))
    length = 2 + seed % 3
    steps[:length] = np.random.default_rng(seed).normal(5, 2, (length, 6)).round(3)
    return ",".join(map(str, [*steps.ravel(), *np.eye(3)[seed % 3]])) + "\n"


def _har_files(folder, seeds):
    return {f"{folder}/sample_{seed}.csv": _har_line(seed) for seed in seeds}


def har(root):
    batches = {
        "in/first.tar.gz": _har_files("hhar/train", range(14)) | _har_files("hhar/test", (20, 21)),
        "more/second.tar.gz": _har_files("hhar/train", range(30, 36)),
    }
    for name, files in batches.items():
        (root / name).parent.mkdir()
        inputs.write_tar(root / name, files)
    return _har_line(100)


def audio(root):
    def noise(seed):
        rate = 2000 if seed % 4 == 3 else 1000
        sound = np.random.default_rng(seed).uniform(-0.5, 0.5, rate * (50 + seed % 3 * 30) // 1000)
        return inputs.clip(sound, rate, subtype="PCM_16")

    first = {f"in/{('rain', 'wind')[n % 2]}/{n}.wav": noise(n) for n in range(8)}
    # Alone, these would give their class the label 0.
    second = {f"more/wind/{n}.wav": noise(n) for n in range(10, 14)}
    inputs.write_files(root, first | second)
    return noise(100)


def mtlcc(root):
    tiles = {n: inputs.tile_arrays(n, nobs=3, size=6, real=2 + n % 2) for n in range(9)}
    inputs.write_mtlcc(root / "in", {"2016": (3, tiles)}, [0, 1, 2, 3, 6, 7], [4, 8], [5], size=6)
    (root / "more/data2016").mkdir(parents=True)
    for path in list((root / "in/data2016").glob("[678].*")):
        path.rename(root / "more/data2016" / path.name)
    return inputs.tile_example(inputs.tile_arrays(100, nobs=3, size=6, real=2))


def scenes(root):
    inputs.write_scene(root / "in/2021-06-01", 0, size=18)
    inputs.write_scene(root / "in/2023-06-01", 1, size=18, without=["B10"])
    random = np.random.default_rng(2)
    ids = random.choice([0, 10, 20, 30], (9, 9))
    terms = (500000, 20, 0, 5000000, 0, -20)
    inputs.write_raster(root / "side/labels.tif", ids, terms, "uint8", nodata=0)
    inputs.write_files(root, {"side/classes.txt": "10|wheat\n20|maize\n30|meadow\n"})
    pixels = random.integers(1200, 9000, (1, 2, 6, 6, 4), np.uint16)
    pixels[0, 0, 0, 0] = 0
    return {"x10": pixels, "num_observations": np.array([2]), "offset": np.array([[0, -1000]])}


def accelerometer(root):
    def log(user, *activities):
        random = np.random.default_rng(user)
        return "".join(
            "{},{},{},{:.2f},{:.2f},{:.2f};\n".format(user, name, 50 * n, *random.normal(3, 4, 3))
            for name in activities
            for n in range(6)
        )

    first = {f"in/logs/user{n}.txt": log(n, "Walking", "Jogging") for n in range(5)}
    second = {f"more/logs/user{n}.txt": log(n, "Walking") for n in range(5, 8)}
    inputs.write_files(root, first | second)
    return log(100, "Walking")


def centred(root):
    def lines(first, count, scale=1):
        rows = scale * np.random.default_rng(first).uniform(1, 100, (count, 3))
        return "".join(
            "r{},{},{:.2f},{:.2f},{:.2f}\n".format(n, n % 2, *row)
            for n, row in enumerate(rows, first)
        )

    first = {"in/train/a.txt": lines(0, 8), "in/eval/b.txt": lines(10, 3)}
    # Their mean is far from the first batch's, so an analyzer that ran again would show.
    inputs.write_files(root, first | {"more/train/c.txt": lines(20, 4, scale=50)})
    return lines(100, 1)


def rejects(root):
    first = _har_files("in/train", range(5)) | _har_files("in/eval", (5, 6))
    inputs.write_files(root, first | {"in/train/short.csv": "1,2,3\n"})
    set_times(root)
    CASES["rejects"].run(root)
    not_finite = "nan," + _har_line(7).partition(",")[2]
    inputs.write_files(root, _har_files("in/train", range(10, 13)))
    inputs.write_files(root, {"in/eval/mixed.csv": _har_line(8) + not_finite})
    inputs.write_files(root, _har_files("more/train", (20, 21)) | {"more/train/cut.csv": "4,5\n"})
    return _har_line(100)


def yt8m_with_a_repeated_video(root):
    """Only the first run's fingerprints can tell an append that it has met the video v1 before."""
    raw = yt8m(root)
    inputs.write_records(root / "more/train3.tfrecord", [inputs.video("v1", 12, 60, [1])])
    return raw


_STEP = """import tensorflow as tf
import tensorflow_transform as tft


def preprocessing_fn(inputs):
    rgb = inputs["mean_rgb"]
    return {
        "mean_rgb": tf.nn.l2_normalize(rgb, -1),
        "centred": rgb - tft.mean(rgb, reduce_instance_dims=False),
        "mean_audio": None,
    }
"""


def preprocess(root):
    inputs.write_files(root, {"side/step.py": _STEP})
    inputs.write_videos(root / "in/train0.tfrecord", 5)
    inputs.write_videos(root / "in/validate0.tfrecord", 2, first=10)
    inputs.write_videos(root / "more/train1.tfrecord", 3, first=20)
    return inputs.video("served", 13, 99)


def nightly(root):
    batches = {
        "in/first.tar.gz": _har_files("train", range(10)) | _har_files("test", (20, 21)),
        "in/second.tar.gz": _har_files("train", range(30, 35)) | _har_files("eval", (40, 41)),
        "more/third.tar.gz": _har_files("train", range(50, 54)),
    }
    for number, (name, files) in enumerate(batches.items()):
        (root / name).parent.mkdir(exist_ok=True)
        inputs.write_tar(root / name, files | {f"train/short_{number}.csv": f"{number},2,3\n"})
    return _har_line(100)


def _noise(seed):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, 64).astype(np.float32)


def speakers(root):
    """The table lists the second batch's clips too, so the data set has a warning."""
    names = ("ann", "bob", "cy", "dee", "eve", "flo")
    table = "file_name,word,speaker,room\n"
    for n in range(16):
        table += f"{n}.wav,{('yes', 'no')[n % 2]},{names[n // 2 % 6]},room {n % 3}\n"
        path = f"{'in' if n < 12 else 'more'}/{n}.wav"
        inputs.write_files(root, {path: inputs.clip(_noise(n), 1000)})
    inputs.write_files(root, {"side/clips.csv": table})
    return inputs.clip(_noise(100), 1000)


def folds(root):
    tiles = {n: inputs.tile_arrays(n, nobs=2, size=6, real=1 + n % 2) for n in range(6)}
    inputs.write_mtlcc(root / "in", {"2016": (2, tiles)}, [0, 1, 2, 5], [3], [4], size=6)
    second_fold = {"train_fold1.tileids": "0\n1\n3\n", "test_fold1.tileids": "2\n5\n"}
    inputs.write_files(root / "in/tileids", second_fold)
    (root / "more/data2016").mkdir(parents=True)
    (root / "in/data2016/5.tfrecord.gz").rename(root / "more/data2016/5.tfrecord.gz")
    return inputs.tile_example(inputs.tile_arrays(100, nobs=2, size=6, real=2))


def blocks(root):
    return {"x": np.float32([[3, -0.5]])}


_SHARED_INPUTS = {f.__name__: f for f in (scenes, accelerometer)}
INPUTS = {
    1: _SHARED_INPUTS | {f.__name__: f for f in (yt8m, har, audio, mtlcc, centred, rejects)},
    2: _SHARED_INPUTS
    | {f.__name__: f for f in (preprocess, nightly, speakers, folds, blocks)}
    | {"yt8m": yt8m_with_a_repeated_video},
}


def module_batch(case, raw):
    """Returns a batch for `serving_module`, which takes no audio files and no job's own format."""
    spec = values.serving_module(case).specs[0]
    if not isinstance(spec, dict):
        return (
            _noise(100)[None]
            if case.job == "audio"
            else [raw.strip() if case.job == "har" else raw]
        )
    random = np.random.default_rng(0)

    def array(tensor):
        shape = [1, *(2 if size is None else size for size in tensor.shape[1:])]
        if tensor.dtype.name == "string":
            return np.full(shape, b"text", object)
        # Pixels get values that are large enough to tell apart. Lengths must stay small.
        low, high = (1200, 9000) if tensor.dtype.name == "uint16" else (1, 3)
        return random.uniform(low, high, shape).astype(tensor.dtype.name)

    return {name: array(tensor) for name, tensor in sorted(spec.items())}


def format2_values(case, root, raw):
    """Returns what the release gave through the features that came with format 2."""
    data, batch = case.data, module_batch(case, raw)
    examples = values.examples(data)
    expected = {
        "stored_order": {
            split: values.places(records, examples[split])
            for split, records in values.random_access(data).items()
        },
        "shard_digests": values.shard_digests(data),
        "batch": batch,
        "served_by_module": values.served_by_module(case, batch),
    }
    if case.name in ("nightly", "blocks"):
        expected["selections"] = values.selections(data)
        batches = values.shuffled_batches(data)
        next(batches), next(batches)
        expected["saved_position"] = {"position": batches.position, "rest": list(batches)}
        follower, shard = shardmill.Follower(), shards(root / "data", "train")[0]
        next(follower.read(shard))
        state = follower.state()
        rest = [record.offset for record in follower.read(shard)]
        expected["follower"] = {"state": json.dumps(state), "rest": rest}
    if case.appended_input:
        copy = shutil.copytree(root / "data", root / "rolled back")
        printed("rollback", copy)
        expected["rolled_back"] = {
            "examples": values.examples(copy),
            "tallies": values.tallies(copy),
        }
    return expected


def make(case, root):
    root.mkdir()
    raw = INPUTS[case.release.format][case.name](root)
    case.write(root)
    shutil.rmtree(case.folder, ignore_errors=True)
    shutil.copytree(root, case.folder)
    if case.release == FIRST:
        rewrite_paths(case.data, str(root), case.neutral_path)

    data = case.data
    expected = {
        "examples": values.examples(data),
        "training_batch": values.training_batches(data),
        "shuffled": values.shuffled(data),
        "resumed": values.shuffled(data, position=3),
        "unscaled": values.unscaled(data),
        "raw": raw,
        "served": values.served(case, raw),
        "verify": printed_json("verify", data),
        "info": printed_json("info", data),
        "head": values.heads(data),
    }
    if case.job == "sentinel2":
        expected["class_ids"] = shardmill.original_class_ids(data, [-1, 0, 1, 2])
    if case.release != FIRST:
        expected |= format2_values(case, root, raw)
    if case.appends:
        add_second_batch(root)
        summary = case.run(root, append=True)
        assert summary.status == "appended"
        if case.release != FIRST:
            expected["append_warnings"] = [warning["code"] for warning in summary.warnings]
        expected["appended"] = values.examples(root / "data")
        expected["tallies"] = values.tallies(root / "data")
    values.save_expected(case, expected)


def imported_release():
    """Returns the release whose code is imported, and exits if that code has been changed."""
    checkout = Path(__file__).resolve().parents[2]
    for package in (shardmill, beam_jobs):
        if Path(package.__file__).resolve().parents[1] != checkout:
            sys.exit(f"{package.__name__} is imported from {package.__file__}, not from {checkout}")
    packages = ("beam_jobs", "schemas", "shardmill", "transforms")
    for release in RELEASES:
        compare = ["git", "diff", "--quiet", release.commit, "--", *packages]
        if subprocess.run(compare, cwd=checkout).returncode == 0:
            return release
    sys.exit(f"{checkout} does not hold the code of a release")


def main(names):
    release = imported_release()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary if release == FIRST else release.neutral_root).resolve()
        for name in names or [*release.cases, "surface"]:
            if name == "surface":
                record = surface.describe(folder / name, release)
                release.surface_file.write_text(json.dumps(record, indent=1) + "\n")
            else:
                make(release.cases[name], folder / name)


if __name__ == "__main__":
    main(sys.argv[1:])
