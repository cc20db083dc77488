"""Labels, splits and groups from names and tables, in the layouts that collections come in."""

import importlib.util
import json
import shutil
import sys

import numpy as np
import pytest

import shardmill
from beam_jobs import Audio, Feature, Har, JobError, Schema, UsageError, Yt8m, load_transform
from beam_jobs.cli import main
from tests import inputs
from tests.conftest import ROOT
from tests.inputs import write_files, write_tar
from tests.outputs import decoded, manifest
from tests.words import Words, held


def clips(*names):
    return {name: inputs.clip(inputs.tone(200 + 50 * n, 0.1)) for n, name in enumerate(names)}


def placed(source, **options):
    found = decoded(Audio, source, duration=0.1, **options)
    assert found.rejects == []
    return sorted(
        (record["id"].decode().rpartition("/")[2], split, record["label"].decode())
        for split, records in found.splits.items()
        for record in records
    )


def test_free_spoken_digits(real_data, tmp_path, capsys):
    flags = [
        "--assign",
        "test=lucas",
        "--sample-rate",
        "8000",
        "--duration",
        "1",
        "--representation",
        "mel",
    ]
    arguments = ["--input", str(real_data / "audio/digits"), "--output", str(tmp_path), *flags]
    assert main(["audio", *arguments, "--name-pattern", "{label}_{group}_{take}.wav"]) == 0
    assert "test: lucas; train: george, jackson, nicolas" in capsys.readouterr().err
    assert manifest(tmp_path)["classes"] == ["0", "1", "2"]
    for split, count in (("train", 27), ("test", 9)):
        examples = list(shardmill.iter_examples(tmp_path, split))
        assert len(examples) == count
        for e in examples:
            assert e["id"] == b"%d_%s_%s.wav" % (e["label"], e["group"], e["take"])
            assert (e["group"] == b"lucas") == (split == "test")
    served = load_transform(tmp_path)((real_data / "audio/digits" / e["id"].decode()).read_bytes())
    np.testing.assert_allclose(served["mel"][0], e["mel"], atol=1e-6)


@pytest.mark.parametrize("packed", [False, True])
def test_esc_50(tmp_path, packed):
    table = "filename,fold,target,category\n1-100-A-0.wav,1,0,dog\n5-7-A-10.wav,5,10,rain\n"
    root = write_files(tmp_path / "esc", clips("audio/1-100-A-0.wav", "audio/5-7-A-10.wav"))
    write_files(root, {"meta/esc50.csv": table})
    source = shutil.make_archive(root, "zip", root) if packed else root
    options = {"columns": "file=filename,label=category,group=fold", "assign": "test=5"}
    assert placed(source, metadata=root / "meta/esc50.csv", **options) == [
        ("1-100-A-0.wav", "train", "dog"),
        ("5-7-A-10.wav", "test", "rain"),
    ]


@pytest.mark.parametrize(
    "saved",
    [
        "file_name,label\n1.wav,10\n",
        "Exported today\r\n\r\nFile Name;Label;\r\n./1.wav;10,0;\r\n".encode("utf-16"),
        '\tlabel\tfile_name\n0\t"1.0E+01"\t1\n',
        '{"file_name": "1.wav", "label": 10.0}',
    ],
)
def test_a_table_however_it_was_saved(tmp_path, saved):
    write_files(tmp_path, clips("1.wav") | {"table": saved})
    assert placed(tmp_path, metadata=tmp_path / "table") == [("1.wav", "train", "10")]


def test_hugging_face_audio_folders(tmp_path):
    write_files(tmp_path, clips("train/1.wav", "train/more/1.wav", "test/1.wav"))
    row = json.dumps({"file_name": "1.wav", "label": 7, "text": "a, b"})
    tables = {
        "train/metadata.csv": "file_name,label\n1.wav,a\nmore/1.wav,b\n",
        "test/metadata.jsonl": row,
    }
    write_files(tmp_path, tables)
    assert placed(tmp_path, metadata=[tmp_path / name for name in tables]) == [
        ("1.wav", "test", "7"),
        ("1.wav", "train", "a"),
        ("1.wav", "train", "b"),
    ]


def test_asvspoof(tmp_path):
    write_files(
        tmp_path,
        clips("ASVspoof2019_LA_train/flac/LA_T_1.flac", "ASVspoof2019_LA_dev/flac/LA_D_1.flac"),
    )
    write_files(
        tmp_path,
        {"t.txt": "LA_0079 LA_T_1 - - bonafide\n", "d.txt": "LA_0069  LA_D_1 - A01 spoof\n"},
    )
    tables = [f"train={tmp_path}/t.txt", f"dev={tmp_path}/d.txt"]
    options = {"metadata": tables, "columns": ["file=2", "label=5", "group=1", "attack=4"]}
    assert placed(tmp_path, **options) == [
        ("LA_D_1.flac", "dev", "spoof"),
        ("LA_T_1.flac", "train", "bonafide"),
    ]
    [record] = decoded(Audio, tmp_path, duration=0.1, **options).splits["dev"]
    assert (record["attack"], record["group"]) == (b"A01", b"LA_0069")


@pytest.mark.parametrize("packed", [False, True])
def test_speech_commands(tmp_path, packed):
    files = clips("yes/a_nohash_0.wav", "no/a_nohash_0.wav", "no/b_nohash_0.wav")
    lists = {
        "validation_list.txt": "yes/a_nohash_0.wav\r\n",
        "testing_list.txt": ".\\no\\b_nohash_0.wav",
    }
    root = write_files(tmp_path / "sc", files | lists)
    source = write_tar(tmp_path / "sc.tgz", files) if packed else f"{root}/[a-z]*"
    given = [f"validation={root}/validation_list.txt", f"test={root}/testing_list.txt"]
    assert placed(source, split_list=given) == [
        ("a_nohash_0.wav", "train", "no"),
        ("a_nohash_0.wav", "validation", "yes"),
        ("b_nohash_0.wav", "test", "no"),
    ]


def test_dev_is_a_split_but_not_as_a_place_to_work_in(tmp_path):
    write_files(tmp_path, clips("g/dev/cat/1.wav", "g/train/cat/2.wav", "dev/clips/cat_1.wav"))
    assert placed(tmp_path / "g")[0] == placed(tmp_path / "g/dev/cat")[0] == ("1.wav", "dev", "cat")
    assert placed(tmp_path / "dev/clips", name_pattern="{label}_*") == [
        ("cat_1.wav", "train", "cat")
    ]


def test_a_pattern_spans_folders_and_asks_where_a_name_has_two_readings(tmp_path):
    write_files(tmp_path, clips("Test/ann/dog_bark_1.WAV"))
    pattern = "{split}/{group}/{label}_{take:d}.wav"
    assert placed(tmp_path, name_pattern=pattern) == [("dog_bark_1.WAV", "test", "dog_bark")]
    for pattern, message in (
        ("{label}_{take}.wav", "label may be 'dog' or 'dog_bark'"),
        ("{label}-{take}.wav", "'dog_bark_1.WAV' is not {label}-{take}.wav"),
    ):
        assert message in decoded(Audio, tmp_path, name_pattern=pattern).rejects[0]


def test_har_takes_labels_and_groups_too(tmp_path):
    line = inputs.har_values(0, label=2)
    files = {"ann_walk.csv": inputs.csv_line(line[:-6]), "bob_sit.csv": inputs.csv_line(line)}
    found = decoded(
        Har, write_files(tmp_path, files), name_pattern="{group}_{label}", assign="devel=bob"
    )
    [ann], [bob] = found.splits["train"], found.splits["devel"]
    assert (ann["label"], ann["group"], bob["label"]) == (3, b"ann", 1)
    np.testing.assert_array_equal(ann["acc"], bob["acc"])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file_name,label\n1,cat\n", r"line 2: '1' matches .*(a/1.txt and .*b/1.txt|2 members)"),
        ("file_name,label\na/1.txt,cat\na/1,dog\n", "two rows that differ: .*line 2 and .*line 3"),
        ("file_name,label\na/1.txt,cat,dog\n", "line 2: 3 cells instead of 2"),
        ("file_name,text,label\na/1.txt,cat\n", "line 2: 2 cells instead of 3"),
        ('file_name,label\na/1.txt,"cat\nb/1.txt,dog\n', "a quote is not closed"),
        ("file_name,label\na/1.txt,#N/A\n", "line 2: the label is a spreadsheet's error"),
        ("file_name,label\na/1.txt,\n", "no label: its row has none: .*line 2"),
        ("name,label\na/1.txt,cat\n", "no row has the title 'file_name'; the first is name, label"),
    ],
)
def test_a_table_that_leaves_a_doubt_is_an_error(tmp_path, table, message, packed):
    files = {"a/1.txt": "x", "b/1.txt": "y"}
    source = (
        write_tar(tmp_path / "in.tgz", files) if packed else write_files(tmp_path / "in", files)
    )
    write_files(tmp_path, {"table.csv": table})
    with pytest.raises(JobError, match=message):
        Words(
            input=source, output=tmp_path / "out", metadata=tmp_path / "table.csv", dry_run=True
        ).run()


@pytest.mark.parametrize("packed", [False, True])
def test_a_table_may_grow_and_may_not_change(tmp_path, packed):
    def run(rows, files, **options):
        (tmp_path / "table.csv").write_text("\n".join(["file_name;label", *rows.split()]))
        files = {f"{name}.txt": name for name in files}
        source = (
            write_tar(tmp_path / "in.tar", files, "w")
            if packed
            else write_files(tmp_path / "in", files)
        )
        options = {"metadata": tmp_path / "table.csv", "append": True} | options
        summary = Words(input=source, output=tmp_path / "out", **options).run()
        return {warning["code"]: warning["count"] for warning in summary.warnings}

    assert run("a;cat b;dog z;dog", "abc") == {"file_without_row": 1, "row_without_file": 1}
    assert run("a;cat b;dog c;dog", "abc") == run("d;cat b;dog", "abcd") == {}
    assert [(word, label) for word, _, label in held(tmp_path / "out")] == list(
        zip("abcd", ["cat", "dog", "dog", "cat"])
    )
    with pytest.raises(JobError, match=r"a\.txt: the tables or lists say something else"):
        run("a;dog e;cat", "abcde")
    with pytest.raises(UsageError, match="changed input: .*table.csv"):
        run("a;dog", "abcd", append=False)
    assert main(["verify", str(tmp_path / "out")]) == 0


def test_a_list_that_gains_or_loses_an_old_file_stops_an_append(tmp_path):
    write_files(
        tmp_path, {"in/cat/1.txt": "a", "in/dog/2.txt": "b", "in/test_list.txt": "cat/1.txt"}
    )
    job = Words(
        input=tmp_path / "in",
        output=tmp_path / "out",
        split_list=f"test={tmp_path}/in/test_list.txt",
        append=True,
    )
    job.run()
    for listed, name in (("cat/1.txt\ndog/2.txt", "2.txt"), ("cat/9.txt", "1.txt")):
        write_files(tmp_path, {"in/test_list.txt": listed})
        with pytest.raises(JobError, match=f"{name}: the tables or lists say"):
            job.run()


def test_unused_tables_get_a_notice_and_numbers_are_in_order(tmp_path):
    files = clips("10_a.wav", "2_a.wav") | {
        "meta.csv": "",
        "testing_list.txt": "",
        "README.txt": "",
    }
    job = Audio(
        input=write_files(tmp_path / "in", files),
        output=tmp_path / "out",
        name_pattern="{label}_a",
        duration=0.1,
    )
    tables, lists = job.run().notices[-2:]
    assert tables.endswith("meta.csv. --metadata takes labels from one.")
    assert lists.endswith("in/testing_list.txt. --split-list takes a split from one.")
    assert manifest(tmp_path / "out")["classes"] == ["2", "10"]


def test_holdout_moves_whole_groups_whatever_else_is_there(tmp_path):
    def sides(folder):
        found = decoded(Words, folder, name_pattern="{group}_*.txt", holdout="eval=0.3").splits
        return {(record["group"], split) for split, records in found.items() for record in records}

    files = {
        f"day{day}/cat/s{n}_{day}{take}.txt": "w"
        for n in range(60)
        for day in (1, 2)
        for take in "ab"
    }
    everything = sides(write_files(tmp_path, files))
    assert len(everything) == 60 and everything == sides(tmp_path / "day2")
    assert 10 < sum(split == "eval" for _, split in everything) < 27


def test_the_example_holds_out_whole_users(tmp_path, monkeypatch):
    lines = (f"{user},{doing},0,{user},1,2\n" for doing in ("Walk", "Sit") for user in range(12))
    write_files(tmp_path, {"logs/all.txt": "".join(lines)})
    spec = importlib.util.spec_from_file_location("example", ROOT / "examples/accelerometer_job.py")
    example = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, example)
    spec.loader.exec_module(example)
    example.Accelerometer(
        input=tmp_path / "logs", output=tmp_path / "out", holdout="eval=0.4", strict=True
    ).run()
    users = [
        {e["user"] for e in shardmill.iter_examples(tmp_path / "out", s)} for s in ("train", "eval")
    ]
    assert all(users) and len(users[0]) + len(users[1]) == 12


def test_a_record_may_name_its_own_split(tmp_path):
    class OwnSplits(Words):
        def schema(self):
            return Schema.of([Feature("word", "string")])

        def records(self, source):
            return ({"word": line, "split": line or None} for _, line in source.lines())

    source = write_files(tmp_path, {"log.txt": "test\n\ndev\ntest\n"})
    assert decoded(OwnSplits, source).counts == {"test": 2, "train": 1, "dev": 1}


def test_a_videos_views_are_held_out_and_sampled_together(tmp_path):
    def ids(**options):
        found = decoded(Yt8m, source, **options).splits
        return {split: {record["id"] for record in records} for split, records in found.items()}

    source = inputs.write_videos(tmp_path / "train0.tfrecord", 200)
    parts = ids(holdout="eval=0.25")
    assert parts["eval/all"] == parts["eval/first_half"] == parts["eval/second_half"]
    assert 30 < len(parts["eval/all"]) == 200 - len(parts["train/all"]) < 70
    small, large = ids(sample="10%"), ids(sample=0.5, holdout="eval=0.25")
    assert small["train/all"] == small["train/first_half"] < large["train/all"] | large["eval/all"]
    assert 8 < len(small["train/all"]) < 35 and 12 < len(large["eval/all"]) < 40


def test_a_sample_is_the_same_however_the_files_come(tmp_path):
    def sample(job, source, name, **options):
        found = decoded(job, source, sample="20%", **options)
        assert found.ledger.num_read == 100 == found.ledger.skipped.total() + found.counts["train"]
        return sorted(record[name] for record in found.splits["train"])

    files = {f"cat/{n}.txt": "\n".join(f"{n}-{i}" for i in range(20)) for n in range(5)}
    loose = sample(Words, write_files(tmp_path / "in", files), "word")
    assert (
        loose == sample(Words, write_tar(tmp_path / "in.tgz", files), "word")
        and 8 < len(loose) < 35
    )
    sounds = write_files(tmp_path / "clips", clips(*(f"cat/{n}.wav" for n in range(100))))
    assert 8 < len(sample(Audio, sounds, "id", duration=0.1)) < 35


def test_a_table_among_its_files_is_about_no_others(tmp_path):
    table = "file_name,label\n1.wav,dog\n2.wav,cat\n"
    write_files(tmp_path, clips("test/1.wav", "train/2.wav") | {"test/metadata.csv": table})
    result = decoded(Audio, tmp_path, metadata=tmp_path / "test/metadata.csv")
    assert result.counts == {"test": 1}
    assert result.ledger.skipped == {"without a row in --metadata": 1}


def test_a_tsv_may_have_stray_quotes_and_a_group_is_assigned_as_it_is_written(tmp_path):
    rows = 'file_name|text|label|group\n1.wav|"Hi|a|1.0\n2.wav|x|b|2.0\n3.wav|bye"|c|2.0\n'
    write_files(tmp_path, clips("1.wav", "2.wav", "3.wav") | {"t.tsv": rows.replace("|", "\t")})
    result = decoded(Audio, tmp_path, metadata=tmp_path / "t.tsv", assign="test=1.0")
    assert result.counts == {"test": 1, "train": 2}


def test_a_row_names_only_its_own_format_in_an_archive(tmp_path):
    source = write_tar(tmp_path / "in.tgz", clips("a.wav", "a.flac", "b.wav"))
    write_files(tmp_path, {"t.csv": "file_name,label\na.wav,dog\nb.jpg,cat\n"})
    assert placed(source, metadata=tmp_path / "t.csv") == [
        ("a.wav", "train", "dog"),
        ("b.wav", "train", "cat"),
    ]
