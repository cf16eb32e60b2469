"""One dataset, written in every format, is the same dataset; and no damage to it gets past with a traceback."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from d2_ddp_guard import GuardError, check_dataset
from d2_ddp_guard.cli.main import main
from d2_ddp_guard.data.geometry import READING_OF_MODE
from d2_ddp_guard.data.readers import textfile
from testing import exports
from testing.exports import WRITERS
from tests.formats.helpers import lay_out, splits_of

every_writer = pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
NAMES = ["no", "007", "a b", "größe", "猫", 'x,"y"', "<b>&", "zebra"]


@st.composite
def datasets(draw):
    names, images = draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True)), []
    for number, stem in enumerate(draw(st.lists(st.sampled_from(["a", "b.c", "d e", "é"]), min_size=1, unique=True))):
        width, height, objects = draw(st.integers(20, 300)), draw(st.integers(20, 300)), []
        for _ in range(draw(st.integers(int(number == 0), 3))):
            x0, y0 = draw(st.floats(0, width - 5)), draw(st.floats(0, height - 5))
            x1, y1 = draw(st.floats(x0 + 4, width)), draw(st.floats(y0 + 4, height))
            points = [(x0, y1), ((x0 + x1) / 2, y0), (x1, y1)] if draw(st.booleans()) else []
            objects.append((draw(st.sampled_from(names)), (x0, y0, x1, y1), points))
        images.append({"file_name": f"{stem}.png", "width": width, "height": height, "objects": objects})
    return names, images


@settings(max_examples=25)
@given(datasets())
def test_every_format_gives_the_same_boxes_within_its_rounding(tmp_path_factory, dataset):
    root, (names, images) = tmp_path_factory.mktemp("formats"), dataset
    lay_out(root / "pixels", {each["file_name"]: (each["width"], each["height"]) for each in images})
    for writer, (_, rounding) in WRITERS.items():
        writer(folder := root / writer.__name__, names, images)
        (folder / "images").symlink_to(root / "pixels")
        (export,) = splits_of(folder).values()
        records = {os.path.basename(each["file_name"]): each for each in export.records()}
        assert export.account()[0] == [] and len(records) == len(images)
        for image in images:
            record = records[image["file_name"]]
            assert (record["width"], record["height"]) == (image["width"], image["height"])
            for (name, box, points), read in zip(image["objects"], record["annotations"], strict=True):
                assert export.classes.names[read["category_id"]] == name
                corners = READING_OF_MODE[read["bbox_mode"]].to_corners(np.array([read["bbox"]]))[0]
                np.testing.assert_allclose(corners, box, atol=rounding + 1e-9, rtol=0, err_msg=writer.__name__)
                if points and writer not in exports.WITHOUT_POLYGONS:
                    np.testing.assert_allclose(read["segmentation"], [np.ravel(points)], atol=rounding + 1e-9, rtol=0)


@every_writer
def test_it_is_checked_as_what_it_is_and_fix_writes_the_coco_file_again(shapes, tmp_path, capsys, writer):
    folder, (kind, rounding) = exports.export(writer, shapes, tmp_path / "export"), WRITERS[writer]
    report = check_dataset(folder, num_classes=3, test_set=True)
    assert report.findings == [] and f"Read {folder} as " in report.summary["taken_for"][0]
    assert report.summary.items() >= {"format": kind, "images": 12, "trained_on": 33, "images_probed": 12}.items()

    assert main(["fix", str(folder), "-o", str(tmp_path / "coco.json")]) == 0
    assert "33 objects in 12 images" in capsys.readouterr().out
    assert check_dataset(tmp_path / "coco.json", images=folder / "images", test_set=True).findings == []
    original, copy = (
        {each["file_name"]: each["objects"] for each in exports.load(path)[1]}
        for path in (shapes, tmp_path / "coco.json")
    )
    for name, objects in original.items():
        assert [each[0] for each in copy[name]] == [each[0] for each in objects]
        np.testing.assert_allclose(
            [each[1] for each in copy[name]], [each[1] for each in objects], atol=rounding + 0.011
        )


def sample(writer, folder):
    """Returns its annotation file."""
    objects = [("cat", (10, 20, 50, 60), []), ("dog", (60, 10, 90, 40), [(60, 40), (75, 10), (90, 40)])]
    writer(folder, ["cat", "dog"], [{"file_name": "a.png", "width": 200, "height": 100, "objects": objects}])
    (path,) = (each for each in folder.rglob("*.*") if each.name != "classes.txt")
    lay_out(folder, {"images/a.png": ()})
    return path


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("sample") for _ in WRITERS]
    paths = [sample(writer, folder) for writer, folder in zip(WRITERS, folders, strict=True)]
    return [(folder, path, path.read_bytes()) for folder, path in zip(folders, paths, strict=True)]


def survives(folder, path, data):
    path.write_bytes(data)
    output = folder.with_suffix(".json")
    assert main(["check", str(folder)]) in (0, 1, 2) and main(["fix", str(path), "-o", str(output), "--force"]) in (
        0,
        1,
        2,
    )


INSERTS = [b"", b"[", b"]", b"{", b'"', b"NaN", b"-", b"null", b"9e99", b"\xff", b"<", b"&", b",", b"\n", b" 0", b"\0"]


@given(
    st.integers(0, len(WRITERS) - 1),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 6), st.sampled_from(INSERTS)), max_size=3),
)
def test_no_damage_to_the_text_gives_a_traceback(samples, which, edits):
    folder, path, data = samples[which]
    for share, length, insert in edits:
        data = data[: (start := int(share * len(data)))] + insert + data[start + length :]
    survives(folder, path, data)


@given(st.data())
def test_no_value_of_another_type_gives_a_traceback(samples, data):
    folder, path, stored = data.draw(st.sampled_from([each for each in samples if each[1].suffix == ".json"]))
    content, places = json.loads(stored), []

    def collect(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            places.append((value, key))
            collect(value[key])

    collect(content)
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = data.draw(
        st.sampled_from([None, [], {}, "", "x\0", -1, 0, 1e300, 10**400, True, [[]], [None], {"a": {}}])
    )
    survives(folder, path, json.dumps(content).encode())


@every_writer
def test_the_limits_hold(tmp_path, writer):
    path = sample(writer, tmp_path)
    text = path.read_text()
    attacks = {}
    if path.suffix == ".xml":
        attacks = {
            "never expanded": f'<!DOCTYPE a [<!ENTITY e "x">]>{text}',
            "64 levels": text[:-25].rpartition("<")[0] + "<a>" * 99,
        }
    elif path.suffix == ".json":
        attacks = {"nested too deeply": text[:-1] + (', "a": ' if text[0] == "{" else ', {"a": ') + "[" * 100_000}
    for said, content in attacks.items():
        path.write_text(content)
        with pytest.raises(GuardError, match=f"{path.name}.*{said}"):
            check_dataset(tmp_path)
    path.write_text(text + " " * (1 << 16))
    is_small = path.suffix in (".xml", ".txt") and writer is not exports.cvat
    os.truncate(path, (textfile.MOST_BYTES if is_small else 8 << 30) + 1)
    with pytest.raises(GuardError, match=f"{path.name}.*past the limit"):
        check_dataset(tmp_path)
