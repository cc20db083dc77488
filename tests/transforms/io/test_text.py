import codecs

import pytest

from transforms.io.text import decode_text

FORMS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", FORMS)
@pytest.mark.parametrize(
    "text",
    [
        "7\n8",
        "0|Ä\n1|b",
        "0|50€\n1|50€",
        "½/0.wav,½\n½/1.wav,½",
        "-4.1;\u20130.7",
        "1,2\n" * 99_999 + "Rübe",
    ],
)
def test_every_encoding_gives_the_same_text(text, encoding):
    assert decode_text(text.encode(encoding), "file") == text


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF16_BE + "Rübe\r\nblé".encode("utf-16-be"),
        "Rübe\rblé\x1a".encode(),
        "Rübe\n".encode("utf-8-sig") + "blé\n".encode("utf-8-sig"),
        "Rübe\n".encode() + "blé\n".encode("cp1252"),
    ],
)
def test_endings_marks_and_joined_files(data):
    assert decode_text(data, "file") == "Rübe\nblé"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["小麦,玉米\n1,2", "Иван,Walking,0,1,2,3", "№,Index,Name\n0,0,a"])
def test_utf_16_without_a_mark_in_any_script(text, encoding):
    assert decode_text(text.encode(encoding), "file") == text


def test_stray_bytes_do_not_hide_the_other_lines():
    assert decode_text("a\nb\n".encode("utf-16") + b"\n", "file") == "a\nb\n"
    assert decode_text(b"\0" + b"7,Walking,0,1\n" * 99, "file").count("7,Walking") == 99
