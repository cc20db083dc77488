"""The text files of MTLCC folders, and vocabularies, as people save them."""

import codecs
import gzip
import io
import json

import openpyxl
import pyarrow.parquet
import pytest

from beam_jobs import JobError, Source
from transforms.frames import vocabulary
from transforms.io.tables import Table
from transforms.sentinel2 import tables


def source(content):
    data = content.encode() if isinstance(content, str) else content
    return Source("file", "file", len(data), data=data)


def read_classes(file):
    return tables.read_classes(Table(file))


def read_vocabulary(file):
    return vocabulary.read_vocabulary(Table(file))


SAVED = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "spaces": lambda text: (
        " " + text.replace("\n", " \n ").replace("|", " | ").replace(",", " , ").replace("=", " = ")
    ),
    "no final newline": lambda text: text.rstrip(),
    "a title": lambda text: "Exported table\n" + text,
    "10.0": lambda text: text.replace("10", "10.0").replace("s10.0", "s10").replace("x10.0", "x10"),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("header", [False, True])
def test_however_they_were_saved(saved, header):
    def read(reader, title, text):
        return reader(source(saved(title * header + text)))

    assert read(read_classes, "id|name\n", "0|Rübe\nno bar\n10|blé €\n") == {
        0: "Rübe",
        10: "blé €",
    }
    assert read(tables.read_tile_ids, "tile\n", "10\n7\n10\n") == [10, 7]
    assert read(
        tables.read_geotransforms, "id,x,a,b,y,c,d,srid\n", "10,0.5,10,0,7.25,0,-10,32632\n"
    ) == {10: ([0.5, 10, 0, 7.25, 0, -10], 32632)}
    assert read(read_vocabulary, "", "Index,Count,Name\n10,5,Café\n1,9,\n0,9,Game\n") == [
        "Game",
        *[""] * 9,
        "Café",
    ]
    ini = "[2016]\ndatadir=données\npix10=24\nnobs=10\nnbands10=4\nnbands20=6\nnbands60=3\n"
    section = read(tables.read_sections, "# about\n", ini)["2016"]
    datadir, shape = tables.section_layout(source(""), "2016", section)
    assert (datadir, shape.images()["x60"]) == ("données", (10, 4, 4, 3))


def test_other_separators():
    assert read_classes(source("1;oat\n5;hop\n")) == {1: "oat", 5: "hop"}
    assert tables.read_geotransforms(source("3;0,5;10;0;7,25;0;-10;32632\n"))[3][0] == [
        0.5,
        10,
        0,
        7.25,
        0,
        -10,
    ]


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (tables.read_tile_ids, "1\n2.5\n", "line 2: '2.5' is not a tile id"),
        (tables.read_tile_ids, "12a\n2\n", "line 1: '12a' is not a tile id"),
        (read_classes, "1|a\n\n1|b\n", "line 3: the class id 1 is listed twice"),
        (read_classes, "only a title\n", "0 lines have the form"),
        (read_classes, "n/a|oat\n1|hop\n", "line 1: 'n/a' is not a class id"),
        (read_classes, "|oat\n1|hop\n", "line 1: '' is not a class id"),
        (read_classes, "0|oat\n#REF!|hop\n", "line 2: '#REF!' is not a class id"),
        (tables.read_tile_ids, "#N/A\n1\n", "line 1: '#N/A' is not a tile id"),
        (tables.read_geotransforms, "1,2,3\n", "line 1: 3 values instead of 8"),
        (tables.read_geotransforms, "1,2,nan,0,5,0,-1,4326\n", "line 1, column 3: 'nan'"),
        (tables.read_sections, "[a]\nx=1\nx=2\n", r"line 3\]: option 'x'"),
        (read_classes, "id,name\n1,\n2,\n", "no class has a name"),
        (read_vocabulary, "Index,Name\n0,\n1,\n", "none has a name"),
        (read_vocabulary, "a,b\n1,2\n", "no row has the titles Index and Name"),
        (read_vocabulary, "Index,Name\n0,a\n0,b\n", "line 3: the index 0 has two names"),
        (read_vocabulary, "Index,Name\n0,a, b\n", "line 2: 3 cells under 2 titles"),
        (read_vocabulary, 'Index,Name\n0,"a\n1,b\n', "quote in the name of 0 is not closed"),
    ],
)
def test_faults_name_the_file_the_line_and_the_cause(reader, text, message):
    with pytest.raises(JobError, match=f"^file: .*{message}"):
        reader(source(text))


def test_the_real_vocabularies(real_data):
    names = read_vocabulary(source((real_data / "yt8m/vocabulary.csv").read_bytes()))
    assert (len(names), names[0], names.count("")) == (3862, "Game", 56)
    names = read_vocabulary(source((real_data / "audioset/class_labels_indices.csv").read_bytes()))
    assert (len(names), names[1]) == (527, "Male speech, man speaking")


def saved_as(form, rows):
    """Returns the bytes of a table in a typed format. The first row has the titles."""
    file, objects = io.BytesIO(), [dict(zip(rows[0], row)) for row in rows[1:]]
    if form == "jsonl":
        return "\n".join(map(json.dumps, objects)).encode()
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), file)
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(file)
    return file.getvalue()


TYPED = ["jsonl", "parquet", "xlsx"]


@pytest.mark.parametrize("form", TYPED)
def test_typed_formats_have_the_same_columns(form):
    rows = [["colour", "NAME", "Index", "Id"], ["red", "oat", 1.0, 5.0], ["", "NA", 0.0, 8.0]]
    assert read_classes(source(saved_as(form, rows))) == {5: "oat", 8: "NA"}
    assert read_vocabulary(source(saved_as(form, rows))) == ["NA", "oat"]
    rows[2][3] = None
    with pytest.raises(JobError, match=r"file: (line 2|row [23]): '' is not a class id"):
        read_classes(source(saved_as(form, rows)))


@pytest.mark.parametrize(
    "text",
    [
        ",id,name\n0,1,wheat\n1,2,maize\n",
        "#,id,name\n0,1,wheat\n1,2,maize\n",
        "Unnamed: 0;Klasse;Bezeichnung\n0;1;wheat\n1;2;maize\n",
        "Name,colour,Class ID\nwheat,red,1\nmaize,blue,2\n",
        "label,name\n1,wheat\n2,maize\n",
        "class,crop\n1,wheat\n2,maize\n",
        ",name\n1,wheat\n2,maize\n",
    ],
)
def test_the_columns_of_classes_are_found_by_title(text):
    assert read_classes(source(text)) == {1: "wheat", 2: "maize"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), "an old .xls file"),
        (gzip.compress(b"id,name\n1,oat\n", mtime=0), "a binary file"),
        (bytes(range(256)) * 9, "a binary file"),
        (saved_as("parquet", [["id"], [1]])[:-9], "it is no Parquet file"),
        (saved_as("xlsx", [["id"], [1]])[:-99], "it is no .xlsx workbook"),
        (b"0,1,wheat\n1,2,maize\n", "either may be the class id"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_gets_a_plain_error(data, message):
    with pytest.raises(JobError, match=message) as caught:
        read_classes(source(data))
    assert str(caught.value).isascii() and str(caught.value).isprintable()


def test_an_encoding_is_named_or_warned_about():
    data = "1|кошка\n".encode("cp1251")
    assert [warning.code for warning in Table(source(data)).warnings] == ["encoding"]
    for saved in (data, "1|кошка\n".encode(), "1|кошка\n".encode("utf-16")):
        table = Table(source(saved), "cp1251")
        assert (tables.read_classes(table), table.warnings) == ({1: "кошка"}, [])
    with pytest.raises(JobError, match="line 1 is not ascii. Check --encoding"):
        Table(source(data), "ascii")
