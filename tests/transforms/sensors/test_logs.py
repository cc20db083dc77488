"""Every form of a sensor log gives the clean file's rows, or a clear error."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import random
from dataclasses import replace
from decimal import Decimal

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from schemas.errors import JobError
from transforms.io.sources import Source
from transforms.sensors import logs
from transforms.sensors.logs import Wanted, layout_of, pieces_of, read_piece

TITLES = ["t", "x", "y", "user", "gt"]
CELLS = [
    ["1000", "0.5", "-1.25", "007", "null"],
    ["1020.5", "2", "NaN", "007", "walk"],
    ["1040", "-3.5", "4.75", "NA", "café"],
    ["1060", "0.125", "6", "NA", "sit"],
]
EXPECTED = [
    (1_000_000_000, [0.5, -1.25], "null", "007"),
    (1_020_500_000, [2.0, None], "walk", "007"),
    (1_040_000_000, [-3.5, 4.75], "café", "NA"),
    (1_060_000_000, [0.125, 6.0], "sit", "NA"),
]
BY_TITLE = Wanted(("x", "y"), "t", "gt", "user", time_unit="ms")
BY_NUMBER = Wanted(("2", "3"), "1", "5", "4", time_unit="ms")


def table(separator=",", cell="{}", end="\n", rows=(TITLES, *CELLS)):
    return "".join(separator.join(map(cell.format, row)) + end for row in rows)


CLEAN = table()
HEADER, BODY = table(rows=[TITLES]), table(rows=CELLS)


def read(data, wanted=BY_TITLE, piece_bytes=1 << 20):
    """Returns the good rows, their places, and the bad rows' places, positions and faults."""
    data = data.encode() if isinstance(data, str) else data
    source = Source("log.csv", "log.csv", len(data), data=data)
    layout = pickle.loads(pickle.dumps(layout_of(source, wanted)))
    good, places, bad = [], [], []
    lines_before = 0
    for piece in pieces_of(source, layout, piece_bytes):
        blocks = list(read_piece(source, layout, piece))
        for rows in blocks:
            for row in rows.bad:
                place = layout.place(lines_before + row.line)
                bad.append((place, len(good) + row.position, row.reason))
            for i in range(len(rows)):
                time = None if rows.times is None else int(rows.times[i])
                values = [None if np.isnan(value) else value for value in rows.values[i].tolist()]
                names = [c.names[c.codes[i]] for c in (rows.label, rows.group) if c is not None]
                good.append((time, values, *names))
                places.append(layout.place(lines_before + rows.lines[i]))
        lines_before += sum(rows.num_lines for rows in blocks)
    return good, places, bad


def parquet():
    columns = dict(zip(TITLES, map(list, zip(*CELLS))))
    columns |= {title: list(map(float, columns[title])) for title in "txy"}
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), sink)
    return sink.getvalue()


def workbook():
    book, sink = openpyxl.Workbook(), io.BytesIO()
    for row in [TITLES, *([float(row[0]), float(row[1]), *row[2:]] for row in CELLS)]:
        book.active.append(row)
    book.save(sink)
    return sink.getvalue()


FORMS = {
    "clean": CLEAN,
    "decimal commas": table(";").replace(".", ","),
    "quoted decimal commas": table(cell='"{}"').replace(".", ","),
    "decimal commas between spaces": table(" ").replace(".", ","),
    "tabs": table("\t"),
    "bars": table("|"),
    "runs of spaces": table(" ", "{:>9}", " \n"),
    "padded": table(",", " {} "),
    "padded with tabs": table(",\t"),
    "quoted": table(cell='"{}"'),
    "padded quotes": table(", ", '"{}"'),
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16": table("\t", end="\r\n").encode("utf-16"),
    "utf-16 without mark": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": table(end="\r\n"),
    "cr": table(end="\r"),
    "sep line": "sep=;\n" + table(";"),
    "remarks": "# a, b\n" + CLEAN.replace("\n1040", '\n# it"s,1,2,3,4\n1040'),
    "title above": "Export of Monday\n\n" + CLEAN,
    "blank lines": table(end="\n\n  \n,,,,\n"),
    "joined files": table(rows=[TITLES, *CELLS[:2]]) + "\ufeff" + table(rows=[TITLES, *CELLS[2:]]),
    "trailing separators": table(end=",\n"),
    "trailing separators in rows": HEADER + table(end=",,\n", rows=CELLS),
    "trailing semicolons": table(";", end=";\n"),
    "numpy header": "# " + CLEAN,
    "numpy header between spaces": "# " + table(" "),
    "no final newline": CLEAN[:-1],
    "no header": BODY,
    "pandas' default titles": "0,1,2,3,4\n" + BODY,
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of utf-16": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "parquet": parquet(),
    "xlsx": workbook(),
    "json lines": "".join(json.dumps(dict(zip(TITLES, row))) + "\n" for row in CELLS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_rows_in_any_pieces(form):
    has_titles = form not in ("no header", "pandas' default titles")
    for wanted in [BY_NUMBER, BY_TITLE] if has_titles else [BY_NUMBER]:
        whole = read(FORMS[form], wanted)
        assert (whole[0], whole[2]) == (EXPECTED, [])
        assert read(FORMS[form], wanted, piece_bytes=7) == whole


@pytest.mark.parametrize("header", [HEADER, "," + HEADER, '"",' + HEADER])
@pytest.mark.parametrize("name", ["{}", '"{}"'])
def test_row_names_do_not_shift_the_columns(header, name):
    rows = [[name.format(number), *row] for number, row in enumerate(CELLS, 1)]
    good, _, bad = read(header + table(rows=rows) + header)
    assert (good, bad) == (EXPECTED, [])


def test_a_quoted_cell_may_hold_separators_and_quotes():
    text = CLEAN.replace("walk", '"walk, ""fast"""')
    for data in (text, text + "\n# remark\n"):
        assert read(data)[0][1][2] == 'walk, "fast"'


@pytest.mark.parametrize("piece_bytes", [1, 30, 1000])
def test_a_quoted_line_break_is_refused_wherever_the_pieces_end(piece_bytes):
    with pytest.raises(JobError, match="log.csv: line 4: a quote is not closed"):
        read(CLEAN.replace("café", '"a\n1050,1,2,b,c"'), piece_bytes=piece_bytes)


@pytest.mark.parametrize(
    ("data", "wanted", "message"),
    [
        (CLEAN.replace("y,", "x,", 1), replace(BY_TITLE, channels=("x",)), "not one column 'x'"),
        (CLEAN, replace(BY_TITLE, channels=("z",)), "line 1: there is no column 'z' among t, x"),
        (BODY, BY_TITLE, "as numbers from 1"),
        (BODY, replace(BY_NUMBER, label="6"), "no column 6"),
        (BODY, replace(BY_NUMBER, label="0"), "numbered from 1"),
        (CLEAN, replace(BY_TITLE, channels=("gt",)), "column gt should hold a channel's numbers"),
        (HEADER + table(end=",9\n", rows=CELLS), BY_TITLE, "5 titles, and the rows .* 6 cells"),
        (HEADER + "0,0,25,-1,5,a,b\n20,0,5,9,81,a,b\n", BY_TITLE, "7 cells. If .* decimal commas"),
        (CLEAN + "t,y,x,user,gt\n" + BODY, BY_TITLE, "line 6: this header has other columns"),
        (BODY + CLEAN, BY_TITLE, "line 1: this row of numbers is above the header"),
        (CLEAN, replace(BY_TITLE, time_unit=None), "Give their unit with --time-unit"),
        (HEADER + "1424696631913250000,1,2,a,b\n", BY_TITLE, "probably in a smaller unit"),
        (HEADER + "01/02/2024 10:00:00,1,2,a,b\n", BY_TITLE, "more than one way"),
        ("t;x;y;user;gt\n1;1,234;2;a;b\n", BY_TITLE, "decimals or thousands"),
        (gzip.compress(CLEAN.encode())[:-12], BY_TITLE, "cut short"),
        (parquet()[:-20], BY_TITLE, "Parquet file is damaged"),
        (b"PAR1" + bytes(40) + parquet()[44:], BY_TITLE, "Parquet file is damaged"),
        (bytes(range(256)) * 9, BY_TITLE, "binary file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_log_that_is_in_doubt_is_refused(data, wanted, message):
    with pytest.raises(JobError, match=message):
        read(data, wanted)


@pytest.mark.parametrize("data", ["", "\n\n", HEADER, HEADER[:-1], "# nothing yet\n"])
def test_a_log_without_rows_is_empty(data):
    assert read(data, piece_bytes=2) == ([], [], [])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("1030,inf,1,a,b", "not a finite number"),
        ("1030,1e39,1,a,b", "not a finite number"),
        ("1030,1,oops,a,b", "not a finite number"),
        ("#DIV/0!,1,1,a,b", "unreadable row"),
        (",1,1,a,b", "bad time"),
        ("0x10,1,1,a,b", "bad time"),
        ("1e30,1,1,a,b", "bad time"),
        ("1030,1,1,a", "too few columns"),
        ("1030,1,1,5,a,b", "too many columns"),
        ("\0\0\0", "too few columns"),
    ],
)
def test_a_bad_row_has_its_line_and_its_position(row, reason):
    data = CLEAN.replace("\n1040", f"\n\n{row}\n1040") + "\n" * 200
    for piece_bytes in (25, 1000):
        good, places, bad = read(data, piece_bytes=piece_bytes)
        assert (good, bad) == (EXPECTED, [("line 5", 2, reason)])
        assert places == ["line 2", "line 3", "line 6", "line 7"]


@pytest.mark.parametrize("end", ["1080,1", "1080,1,2,NA,si", "1080,1,2,NA,", '1080,1,2,NA,"si'])
def test_a_cut_last_line_is_a_bad_row(end):
    for piece_bytes in (5, 1000):
        good, _, bad = read(CLEAN + end, piece_bytes=piece_bytes)
        assert (good, [row[0] for row in bad]) == (EXPECTED, ["line 6"])


@pytest.mark.parametrize("cell", ["", " ", "nan", "NA", "N/A", "#N/A", "null", "None", '""'])
def test_missing_samples(cell):
    assert read(CLEAN.replace("NaN", cell))[0] == EXPECTED


def test_without_times_an_empty_row_is_a_missing_sample_and_a_blank_line_is_not():
    good, _, bad = read("x,y\n1,2\n,\n\n3,4\n", Wanted(("x", "y")))
    assert ([row[1] for row in good], bad) == ([[1, 2], [None, None], [3, 4]], [])


def test_a_point_among_decimal_commas_is_not_guessed_at():
    good, _, bad = read("x;y\n0,5;1\n1.234;2\n", Wanted(("x", "y")))
    assert (good, bad) == ([(None, [0.5, 1])], [("line 3", 1, "not a finite number")])


def test_whole_numbers_that_were_saved_as_floats_are_one_name():
    names = ["1", "1.0", "1.000000000000000000e+00", "01", "1.10", "1e1", ""]
    good, _, _ = read("".join(f"0.5,{name}\n" for name in names), Wanted(("1",), label="2"))
    assert [row[2] for row in good] == ["1", "1", "1", "01", "1.10", "1e1", ""]


def test_the_quirks_of_wisdm():
    data = (
        "33,Jogging,49105962326000,-0.5,12.5,0.5;\n"
        "33,Jogging,49106062271000,5,11,1;33,Jogging,0,4,10,2;\n\n"
        "11,Walking,1867172313000,4.5,4.5,;\n"
        "11,Walking,1867222270000,1,2,3,;\n"
        "11,Walking,1867272270000,7,8,9\n"
    )
    for piece_bytes in (9, 1000):
        good, places, bad = read(
            data, Wanted(("4", "5", "6"), "3", "2", "1", None, "ns"), piece_bytes
        )
        assert good == [
            (49105962326000, [-0.5, 12.5, 0.5], "Jogging", "33"),
            (49106062271000, [5, 11, 1], "Jogging", "33"),
            (0, [4, 10, 2], "Jogging", "33"),
            (1867172313000, [4.5, 4.5, None], "Walking", "11"),
            (1867222270000, [1, 2, 3], "Walking", "11"),
            (1867272270000, [7, 8, 9], "Walking", "11"),
        ]
        assert places == ["line 1", "line 2", "line 2", "line 4", "line 5", "line 6"]
        assert bad == []


def times_of(cells, unit=None):
    data = "t;x\n" + "".join(f"{cell};1\n" for cell in cells)
    good, _, bad = read(data, Wanted(("x",), "t", time_unit=unit))
    return [row[0] for row in good], [row[0] for row in bad]


@pytest.mark.parametrize(("unit", "digits"), [("s", 9), ("ms", 6), ("us", 3), ("ns", 0)])
def test_numeric_times_are_exact(unit, digits):
    rng = random.Random(digits)
    times = [rng.randrange(-9 * 10**18, 9 * 10**18) // 10 ** rng.randrange(19) for _ in range(500)]
    for form in ("f", "E", ".45f"):
        cells = [format(Decimal(time).scaleb(-digits), form) for time in times]
        assert times_of(cells, unit) == (times, [])


def test_times_as_spreadsheets_and_printf_write_them():
    assert times_of(["1.42469663191325E+018", "+5"], "ns")[0] == [1424696631913250000, 5]
    cells = ["0.059999999999999998", "5.551115123125783e-17", "0e77", "1e-400"]
    assert times_of(cells, "s")[0] == [60_000_000, 0, 0, 0]


def test_whole_times_are_exact_and_never_wrap_around():
    assert times_of(["1424696631913248572", "7"], "ns") == ([1424696631913248572, 7], [])
    for large in ("9300000000", "9" * 25):
        assert times_of(["1", "2", large], "s") == ([10**9, 2 * 10**9], ["line 4"])


def test_iso_times():
    noon = 1_704_110_400 * 10**9
    local = ["2024-01-01T12:00:00.123456789", "2024-01-01 12:00", "2024/01/01 12:00:00,5"]
    bad = ["2024-02-30 12:00:00", "2024-01-01T12:00:00Z", "2924-01-01 12:00:00"]
    assert times_of(local + bad) == (
        [noon + 123456789, noon, noon + 500_000_000],
        ["line 5", "line 6", "line 7"],
    )
    zones = ["12:00:00Z", "13:00:00+01:00", "07:00:00 -0500", "12:00:00.0000000001 UTC"]
    assert times_of([f"2024-01-01 {zone}" for zone in zones]) == ([noon] * 4, [])


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_pieces_and_blocks_give_the_same_rows(end, monkeypatch):
    rng = random.Random(0)
    odd = ["", "# note", HEADER.strip(), "1,2", "5,bad,1,a,b", '6,1,2,"a,b",c,', "7, 1 ,,a,b"]
    lines = [rng.choice(odd) if rng.random() < 0.2 else f"{n},{n}.5,1,u,g" for n in range(120)]
    data = end.join([HEADER.strip(), *lines])
    whole = read(data)
    assert len(whole[0]) == sum(line.endswith("u,g") or line in odd[5:] for line in lines)
    assert len(whole[2]) == sum(line in odd[3:5] for line in lines)
    for piece_bytes, block_bytes in [(37, 1000), (300, 41), (5000, 16)]:
        monkeypatch.setattr(logs, "BLOCK_BYTES", block_bytes)
        assert read(data, piece_bytes=piece_bytes) == whole
