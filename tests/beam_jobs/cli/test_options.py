import dataclasses
import json

import pytest

from beam_jobs import Yt8m, registry
from beam_jobs.cli import main
from beam_jobs.cli.job_command import job_parser
from beam_jobs.runners import beam_options
from beam_jobs.summary import Summary
from schemas import options
from tests import inputs


@pytest.fixture
def parsed(monkeypatch):
    """Runs the command up to the point where the job would start."""

    def parse(*arguments):
        calls = []
        monkeypatch.setattr(
            Yt8m,
            "run",
            lambda job, beam_args: calls.append((job, beam_args)) or Summary("unchanged", "", ""),
        )
        assert main(["yt8m", *map(str, arguments)]) == 0
        return calls[0]

    return parse


@pytest.mark.parametrize("name", registry.JOBS)
def test_no_option_of_ours_is_one_of_beams(name):
    ours = {options.flag(field.name) for field in dataclasses.fields(registry.job_class(name))}
    theirs = set(beam_options.beam_parser()._option_string_actions)
    assert {"--labels", "--region"} < theirs
    assert not (ours | {"--json", "--config"}) & theirs


@pytest.mark.parametrize("name", registry.JOBS)
def test_a_switch_sets_its_option_and_its_negation_clears_it(name):
    job_class = registry.job_class(name)
    parser = job_parser(job_class)
    for field in dataclasses.fields(job_class):
        if options.type_and_count(job_class, field.name)[0] is bool:
            flag = options.flag(field.name)
            assert vars(parser.parse_args([flag])) == {field.name: True}
            assert vars(parser.parse_args([f"--no-{flag[2:]}"])) == {field.name: False}


def test_flags(parsed):
    arguments = (
        "--input /a,b /c --runner DirectRunner --input=/d --output /o --range -1e-3 2 "
        "--stats mean,max top5 --shard-size 1.5MB --max-bad-records 0.50% --per-channel"
    )
    job, beam_args = parsed(*arguments.split())
    assert job.input == ("/a,b", "/c", "/d")
    assert job.range == (-0.001, 2)
    assert job.stats == ("mean", "max", "top5")
    assert (job.shard_size, job.max_bad_records, job.per_channel) == (1_500_000, "0.5%", True)
    assert beam_args == ["--runner", "DirectRunner"]


def test_flags_override_the_config_file(parsed, tmp_path):
    text = (
        'input = ["in"]\noutput = "gs://b/o"\nseed = 3\nshard-size = "1MiB"\nper_channel = true\n'
    )
    text += '[beam]\nrunner = "FlinkRunner"\nexperiments = ["a", "b"]\n'
    (tmp_path / "job.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    job, beam_args = parsed("--config", tmp_path / "job.toml")
    assert (job.input, job.output, job.seed, job.shard_size) == (
        (f"{tmp_path}/in",),
        "gs://b/o",
        3,
        1 << 20,
    )
    assert beam_args == ["--runner=FlinkRunner", "--experiments=a", "--experiments=b"]
    job, _ = parsed(
        "--config", tmp_path / "job.toml", "--input", "/x", "--num-shards", 2, "--no-per-channel"
    )
    assert (job.input, job.seed, job.shard_size, job.num_shards, job.per_channel) == (
        ("/x",),
        3,
        None,
        2,
        False,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--normalise", "zscore"],
            "neither shardmill nor Beam knows --normalise. Did you mean --normalize?",
        ),
        (["--workers", "1", "secret=hush"], "nor Beam knows secret. "),
        (["--normalize", "sigmoid"], "'sigmoid' is not one of minmax, zscore, percentile, none"),
        (["--range", "1", "1"], "LO must be below HI"),
        (["--range", "0", "1"], "--range is the target of --normalize minmax"),
        (["--num-shards", "0"], "below the minimum of 1"),
        (["--num-shards", "2", "--shard-size", "1M"], "not both"),
        (["--shard-size", "big"], "not a size"),
        (["--max-bad-records", "101%"], "neither a count nor a percentage"),
        (["--append", "--overwrite"], "does not go with"),
        (["--stats", "median"], "'median' is not one of"),
        (["--split", "../up"], "cannot name a split"),
        (["--transform-from", "/nowhere"], "there is no manifest.json"),
        (["--runner", "NoRunner"], "Beam has no such runner"),
        (["--direct_num_workers", "many"], "invalid int value"),
        (["--runner", "DataflowRunner", "--project", "p"], "needs --region, --temp_location"),
        (
            ["--runner=DataflowRunner", "--project=p", "--region=r", "--temp_location=gs://b/t"],
            "is a local path",
        ),
        (
            ["--runner", "FlinkRunner", "--flink_master", "localhost:1"],
            "is a local path, which the workers of FlinkRunner cannot see",
        ),
        (["--config", "{tmp}/job.toml"], "job.toml: sed is given twice or is no option"),
    ],
)
def test_wrong_usage_exits_2_and_writes_nothing(tmp_path, capsys, arguments, message):
    source = inputs.write_videos(tmp_path / "train0.tfrecord", 1)
    (tmp_path / "job.toml").write_text("sed = 1\n")
    arguments = [argument.format(tmp=tmp_path) for argument in arguments]
    paths = ["--input", str(source), "--output", str(tmp_path / "out")]
    assert main(["yt8m", *paths, "--json", *arguments]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert json.loads(printed.out)["status"] == "failed"
    assert not (tmp_path / "out").exists()


def test_a_pattern_that_matches_nothing_exits_1(tmp_path, capsys):
    assert (
        main(["yt8m", "--input", f"{tmp_path}/*.tfrecord", "--output", str(tmp_path / "out")]) == 1
    )
    assert "*.tfrecord: the pattern matches nothing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("audio --duration 1e305", "--duration: 1e305 is above the maximum of 86,400"),
        ("audio --duration 8e4 --frame-step 1000000", "1,280,000,000 samples is over the limit"),
        ("audio --sample-rate 9999999", "above the maximum of 768,000"),
        ("audio --shape 99999 99999", "over the limit of 128 MiB"),
        ("har --steps 999999999", "over the limit of 16 MiB"),
        ("har --workers 99999", "above the maximum of 1,024"),
        (f"har --shard-size {'9' * 400}", "is not a size"),
        ("yt8m --quantized-range 0 1e308", "above the maximum"),
        ("yt8m --nonsense", "knows --nonsense. See --help."),
        ("yt8m --num-shard 2", "Did you mean --num-shards?"),
        ("yt8m --runer x", "Did you mean --runner?"),
    ],
)
def test_limits_and_misspellings_are_refused_at_once(arguments, message, tmp_path, capsys):
    assert main([*arguments.split(), "--input=/nowhere", f"--output={tmp_path}"]) == 2
    assert message in capsys.readouterr().err
