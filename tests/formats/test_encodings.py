"""A file is decoded as it was written, or is refused with its name and the cause."""

import pytest

from d2_ddp_guard import GuardError
from d2_ddp_guard.data.readers import textfile
from d2_ddp_guard.data.readers.coco import read_coco

NAMES = "cat\n\N{CYRILLIC SMALL LETTER YA}\n猫\n"
CYRILLIC = "\N{CYRILLIC SMALL LETTER YA}" * 3 + "\n"
XML = '<?xml version="1.0" encoding="{}"?><annotation><name>café</name></annotation>'


def written(folder, content):
    (folder / "labels").write_bytes(content)
    return str(folder / "labels")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("padding", ["", "\0\0"], ids=["plain", "padded"])
def test_unicode_is_read(tmp_path, encoding, padding):
    assert textfile.read_text(written(tmp_path, (NAMES + padding).encode(encoding))) == NAMES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("cat\ncafé\n".encode("cp1252"), "line 2 is not valid UTF-8"),
        (NAMES.encode("utf-16")[:-1], "is not valid UTF-16"),
        (CYRILLIC.encode("utf-16-le"), "line 1 has the control character"),
        (b"cat\n" + "dog\n".encode("utf-16-le"), "line 2 has the control character"),
    ],
    ids=["a code page", "cut off", "no byte-order mark", "appended"],
)
def test_text_that_would_be_misread_is_refused(tmp_path, content, cause):
    with pytest.raises(GuardError, match=f"labels: .*{cause}.*save the file again as UTF-8"):
        textfile.read_text(written(tmp_path, content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_xml_is_read_as_it_declares(tmp_path, encoding):
    path = written(tmp_path, XML.format(encoding).encode(encoding))
    assert textfile.read_xml(path, "annotation", "VOC").findtext("name") == "café"


@pytest.mark.parametrize(("declared", "cause"), [("utf-8", "another encoding"), ("gbk", "multi-byte.*as UTF-8")])
def test_xml_that_cannot_be_decoded_is_refused(tmp_path, declared, cause):
    with pytest.raises(GuardError, match=f"labels: .*{cause}"):
        textfile.read_xml(written(tmp_path, XML.format(declared).encode("gbk")), "annotation", "VOC")


def test_a_bad_byte_in_a_coco_field_that_is_not_read_is_refused_with_its_line(tmp_path):
    content = b'{"images": [], "categories": [],\n"annotations": [\n{"note": "caf\xe9", "image_id": 1}]}'
    with pytest.raises(GuardError, match="labels: line 3 is not valid UTF-8"):
        read_coco(written(tmp_path, content))
