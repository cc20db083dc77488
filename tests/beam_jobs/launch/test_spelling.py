"""What a record means does not depend on how the input was spelled."""

import shutil

import pytest

import shardmill
from beam_jobs import Audio, JobError, UsageError
from tests import inputs
from tests.inputs import write_files, write_tar
from tests.outputs import decoded, manifest
from tests.words import Words, held

CLIP = inputs.clip(inputs.tone(440, 0.1))
SHORT = {"duration": 0.1}


def meanings(source):
    splits = decoded(Audio, source, **SHORT).splits
    return sorted((split, record["label"].decode()) for split in splits for record in splits[split])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["test/cat/1.wav", "train/dog/1.wav"], [("test", "cat"), ("train", "dog")]),
        (["test/cat/1.wav", "test/cat/2.wav"], [("test", "cat")] * 2),
        (["test/cat/1.wav"], [("test", "cat")]),
        (["val/cat/ann/1.wav", "train/cat/bob/1.wav"], [("train", "cat"), ("val", "cat")]),
        (["cat/1.wav", "dog/1.wav"], [("train", "cat"), ("train", "dog")]),
    ],
)
def test_every_spelling_gives_the_same_splits_and_labels(tmp_path, names, expected):
    files = dict.fromkeys(names, CLIP)
    folder, stars = write_files(tmp_path / "g", files), "*/" * names[0].count("/")
    spellings = [
        folder,
        f"{folder}/{stars}*.wav",
        f"{folder}/**/*.wav",
        sorted(folder.glob(f"{stars}*.wav")),
        sorted(folder.glob(stars[:-1])),
        write_tar(tmp_path / "g.tar.gz", files),
        shutil.make_archive(tmp_path / "around", "zip", tmp_path, "g"),
    ]
    assert [meanings(source) for source in spellings] == [expected] * len(spellings)


def test_archives_in_split_folders(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        write_tar(tmp_path / split / "clips.tar.gz", {"cat/1.wav": CLIP})
        write_tar(tmp_path / split / "dog.tar.gz", {"1.wav": CLIP})
    expected = [(split, label) for split in ("test", "train") for label in ("cat", "dog")]
    assert meanings(tmp_path) == expected
    assert meanings(tmp_path / "test") == expected[:2]


def test_a_clip_beside_an_archives_class_folders_is_no_class(tmp_path):
    archive = write_tar(tmp_path / "g.tar.gz", dict.fromkeys(["g/a.wav", "g/cat/1.wav"], CLIP))
    with pytest.raises(JobError, match="beside the class folders, in g/"):
        Audio(input=archive, output=tmp_path / "out", **SHORT).run()


def test_two_versions_of_a_member_are_refused(tmp_path):
    archive = write_tar(tmp_path / "g.tar", {"cat/1.txt": "a"}, "w")
    write_tar(archive, {"cat/1.txt": "a"}, "a")
    assert decoded(Words, archive).counts == {"train": 1}
    write_tar(archive, {"cat/1.txt": "b"}, "a")
    with pytest.raises(JobError, match="cat/1.txt: the archive holds two versions"):
        decoded(Words, archive)


def test_a_file_that_has_moved_to_another_split_is_a_change(tmp_path):
    source = write_files(tmp_path / "in", {"train/cat/1.txt": "a"})
    Words(input=source / "train/cat", output=tmp_path / "out").run()
    (source / "train").rename(source / "test")
    with pytest.raises(UsageError, match="1 new input"):
        Words(input=source / "test/cat", output=tmp_path / "out").run()
    Words(input=source / "test/cat", output=tmp_path / "out", overwrite=True).run()
    assert held(tmp_path / "out") == [("a", "test", "cat")]


def test_transform_from_takes_over_the_class_order(tmp_path):
    write_files(tmp_path, dict.fromkeys(["a/fake/1.wav", "a/real/1.wav"], CLIP))
    write_files(tmp_path, dict.fromkeys(["test/real/1.wav", "test/other/1.wav"], CLIP))
    Audio(input=tmp_path / "a", output=tmp_path / "first", **SHORT).run()
    out = tmp_path / "second"
    Audio(input=tmp_path / "test", output=out, transform_from=tmp_path / "first", **SHORT).run()
    assert manifest(out)["classes"] == ["fake", "real", "other"]
    labels = {e["id"]: e["label"] for e in shardmill.iter_examples(out, "test")}
    assert labels == {b"real/1.wav": 1, b"other/1.wav": 2}


def test_a_list_of_files_that_may_have_left_its_split_behind_gets_a_warning(tmp_path):
    write_files(tmp_path, dict.fromkeys(["test/corpus/cat/1.wav", "test/corpus/dog/1.wav"], CLIP))
    [warning] = decoded(Audio, sorted(tmp_path.rglob("*.wav")), **SHORT).plan.warnings
    assert warning.code == "split_above_input" and "the folder test" in warning.message
