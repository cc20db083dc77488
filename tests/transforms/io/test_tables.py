"""The text files of MTLCC folders, and vocabularies, as people save them."""

import codecs

import pytest

from beam_jobs import JobError, Source
from transforms.sentinel2 import tables
from transforms.yt8m.vocabulary import read_vocabulary


def source(content):
    data = content.encode() if isinstance(content, str) else content
    return Source("file", "file", len(data), data=data)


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

    assert read(tables.read_classes, "id|name\n", "0|Rübe\nno bar\n10|blé €\n") == {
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
    assert tables.read_classes(source("1;oat\n5;hop\n")) == {1: "oat", 5: "hop"}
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
        (tables.read_classes, "1|a\n\n1|b\n", "line 3: the class id 1 is listed twice"),
        (tables.read_classes, "only a title\n", "0 lines have the form"),
        (tables.read_classes, "n/a|oat\n1|hop\n", "line 1: 'n/a' is not a class id"),
        (tables.read_classes, "|oat\n1|hop\n", "line 1: '' is not a class id"),
        (tables.read_classes, "0|oat\n#REF!|hop\n", "line 2: '#REF!' is not a class id"),
        (tables.read_tile_ids, "#N/A\n1\n", "line 1: '#N/A' is not a tile id"),
        (tables.read_geotransforms, "1,2,3\n", "line 1: 3 values instead of 8"),
        (tables.read_geotransforms, "1,2,nan,0,5,0,-1,4326\n", "line 1, column 3: 'nan'"),
        (tables.read_sections, "[a]\nx=1\nx=2\n", r"line 3\]: option 'x'"),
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
