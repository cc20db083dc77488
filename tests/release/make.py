"""Writes the data sets in `format1/`, and `surface1.json`. It runs only on the release's code:

    git worktree add ../release f4c4b88 && cp -r tests/release ../release/tests/
    cd ../release && python -m tests.release.make [CASE ... | surface]

Use it to add a case. What is committed already stays as it is.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import shardmill
from tests import inputs
from tests.release import surface, values
from tests.release.cases import CASES, add_second_batch, printed_json, rewrite_paths, set_times

RELEASE = "f4c4b88"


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


INPUTS = {f.__name__: f for f in (yt8m, har, audio, mtlcc, scenes, accelerometer, centred, rejects)}


def make(case, root):
    root.mkdir()
    raw = INPUTS[case.name](root)
    set_times(root)
    case.run(root, append=(root / "data").exists())
    shutil.rmtree(case.folder, ignore_errors=True)
    shutil.copytree(root, case.folder)
    rewrite_paths(case.data, str(root), case.neutral_path)

    data = case.data
    expected = {
        "examples": values.examples(data),
        "training_batch": values.training_batch(data),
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
    if case.appends:
        add_second_batch(root)
        assert case.run(root, append=True).status == "appended"
        expected["appended"] = values.examples(root / "data")
        expected["tallies"] = values.tallies(root / "data")
    values.save_expected(case, expected)


def main(names):
    checkout = Path(shardmill.__file__).parent.parent
    packages = ("beam_jobs", "schemas", "shardmill", "transforms")
    if subprocess.run(
        ["git", "diff", "--quiet", RELEASE, "--", *packages], cwd=checkout
    ).returncode:
        sys.exit(f"{checkout} does not hold the code of {RELEASE}")
    with tempfile.TemporaryDirectory() as folder:
        for name in names or [*CASES, "surface"]:
            root = Path(folder).resolve() / name
            if name == "surface":
                surface.SNAPSHOT.write_text(json.dumps(surface.describe(root), indent=1) + "\n")
            else:
                make(CASES[name], root)


if __name__ == "__main__":
    main(sys.argv[1:])
