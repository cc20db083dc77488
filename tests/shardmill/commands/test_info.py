from tests.shardmill.commands.data_sets import WARNING, write_nights


def test_later_runs_stand_beside_the_analyzed_one_and_warnings_come_last(nights, run):
    text = run("info", nights)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "4 2026-01-01 02:00:00 UTC 12 1,000.00 (acc) constant" in lines
    assert "Statistics of the analyzed run, from train" in text and "0 0 0 0 run 4" in lines
    assert lines[-1] == r"warning: constant: <b>acc</b> is 0\x1b[2J"
    summary = run("info", nights, "--json")
    assert summary["warnings"] == [WARNING] and len(summary["runs"]) == 4


def test_many_runs_are_cut_to_the_latest(tmp_path, run):
    text = run("info", write_nights(tmp_path / "d", ["train"], nights=30))
    assert "The latest 12 of 30 runs" in text and "run 19" in text and "run 18" not in text
