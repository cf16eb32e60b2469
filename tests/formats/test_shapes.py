"""Each format's shapes: those that become objects, and the account of the others."""

import base64
import io
import json
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from d2_ddp_guard import GuardError, check_dataset
from d2_ddp_guard.cli.main import main
from d2_ddp_guard.core import render
from tests.formats.helpers import BOX, labelme, lay_out, not_checked, objects_of, splits_of, verdict, voc_with


def yolo(folder, text, **more):
    return lay_out(folder, {"labels/a.txt": text, "images/a.jpg": (), "classes.txt": "cat\ndog\n", **more})


def first_mask(path):
    return coco_mask.decode(splits_of(path)[""].records()[0]["annotations"][0]["segmentation"])


@pytest.mark.parametrize(
    ("line", "expected", "said"),
    [
        ("0 0.5 0.5 0.2", "error[field-invalid]", "3 numbers after the class"),
        ("0 0.5 0.5 0.2 0.2 0.93", "error[field-invalid]", "a confidence"),
        ("0 0,5 0,5 0,2 0,2", "error[field-invalid]", "'0,5' is not"),
        ("cat 0.5 0.5 0.2 0.2", "error[field-invalid]", "'cat' is not"),
        ("0 nan 0.5 0.2 0.2", "error[field-invalid]", "'nan' is not"),
        ("-1 0.5 0.5 0.2 0.2", "error[field-invalid]", "its class is -1"),
        ("0 100 50 40 40", "error[field-invalid]", "divide x and width"),
        ("2 0.5 0.5 0.2 0.2", "error[category-invalid]", "its class is 2, and the last is 1"),
        ("1 0.5 0.5 0 0.2", "warning[box-degenerate]", "must be above 0"),
        ("1 0.95 0.5 0.2 0.2", "warning[box-outside-image]", '"dog" spans [170, 40, 210, 60] in an image of 200x100'),
        (BOX, "note[box-duplicate]", "remove these lines"),
    ],
)
def test_a_bad_yolo_line_is_named_in_the_words_of_yolo(tmp_path, line, expected, said):
    good = "".join(f"0 0.5 {0.2 + n / 400} 0.1 0.1\n" for n in range(200))
    report = check_dataset(yolo(tmp_path, f"{BOX}\n{line}\n{good}"))
    shown = render(report.findings)
    assert verdict(tmp_path) == [expected] and f"{tmp_path}/labels/a.txt, line 3: " in shown and said in shown
    assert not any(word in shown for word in ("bbox", "category_id", "segmentation", "COCO", "thing_classes"))
    assert report.summary["annotations"] == 202 == report.summary["trained_on"] + sum(report.summary["lost"].values())


@pytest.mark.parametrize(
    ("text", "description"),
    [
        (BOX.replace("\n", "\r\n").encode("utf-16"), ""),
        ("\ufeff# made by hand\n0.0\t5e-1  .5 0.2 0.4 ", ""),
        ("0 0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7", ""),
        ("0 0.5 0.5 0.2 0.4 0.1 0.1 2 0 0 0", ""),
        ("0 0.5 0.5 0.2 0.4 0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]"),
    ],
    ids=["utf-16", "untidy", "oriented", "pose", "pose without flags"],
)
def test_ordinary_yolo_lines(tmp_path, text, description):
    yolo(tmp_path, text, **{"data.yaml": f"names: [cat, dog]\n{description}"})
    assert objects_of(tmp_path) == [("cat", [80, 30, 120, 70])] and verdict(tmp_path) == []


@pytest.mark.parametrize(
    ("stated", "numbers"), [("xywh", lambda x, y: (x, y, 0.3, 0.3)), ("xyxy", lambda x, y: (x, y, x + 0.3, y + 0.3))]
)
def test_corners_written_into_yolo_are_named_and_converted_only_when_stated(tmp_path, capsys, stated, numbers):
    places = [(x / 10, y / 10) for x in range(7) for y in range(7)]
    folder = yolo(tmp_path / "set", "".join("0 {} {} {} {}\n".format(*numbers(*each)) for each in places))
    assert verdict(folder) == ["error[bbox-mode-mismatch]"]
    words = ["fix", str(folder), "-o", str(tmp_path / "coco.json")]
    assert main(words) == 2 and "--box-format" in capsys.readouterr().err
    assert main([*words, "--box-format", stated]) == 0
    assert json.loads((tmp_path / "coco.json").read_text())["annotations"][8]["bbox"] == [20, 10, 60, 30]
    yolo(folder, "".join(f"0 {x + 0.15} {y + 0.15} 0.3 0.3\n" for x, y in places))
    assert verdict(folder) == []


def test_yolo_fractions_are_of_the_image_as_exif_turns_it(tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (100, 200)).save(yolo(tmp_path, BOX) / "images" / "a.jpg", exif=exif)
    assert objects_of(tmp_path) == [("cat", [80, 30, 120, 70])] and verdict(tmp_path) == []


def test_labelme_shapes_are_all_accounted_for(tmp_path):
    triangle = [[10, 10], [30, 10], [20, 30]]
    content = labelme(
        ("from any corner", "rectangle", [[50, 20], [10, 60]]),
        ("round", "circle", [[100, 50], [103, 54]]),
        ("parts", "polygon", triangle, ("group_id", 0)),
        ("parts", "polygon", [[x + 100, y] for x, y in triangle], ("group_id", 0)),
        ("other", None, triangle, ("group_id", 0)),
        ("a", "point", [[1, 1]]),
        ("a", "linestrip", triangle),
        ("a", "polygon", triangle[:2]),
        ("a", "cuboid", triangle),
        ("__ignore__", "polygon", triangle),
        ("", "polygon", triangle),
        ("a", "polygon", [1, 2, 3]),
    )
    lay_out(tmp_path, {"a.json": content, "a.jpg": ()})
    assert objects_of(tmp_path) == [
        ("from any corner", [10, 20, 50, 60]),
        ("round", [95, 45, 105, 55]),
        ("parts", [10, 10, 130, 30]),
        ("other", [10, 10, 30, 30]),
    ]
    report = check_dataset(tmp_path)
    places = {example["shape"]: finding.rule for finding in report.findings for example in finding.examples}
    left_out = dict.fromkeys([6, 7, 9, 10], "shape-left-out")
    assert places == {**left_out, 8: "polygon-invalid", 11: "category-invalid", 12: "field-invalid"}
    assert (report.summary["trained_on"], sum(report.summary["lost"].values())) == (4, 7)


def test_painted_masks_keep_their_pixels(tmp_path):
    patch, expected = np.array([[0, 1, 1], [1, 1, 0]], dtype=np.uint8), np.zeros((100, 200), dtype=np.uint8)
    expected[20:22, 10:13] = patch
    Image.fromarray(patch * 255).save(stored := io.BytesIO(), "PNG")
    drawn = ("a", "mask", [[10, 20], [12, 21]], ("mask", base64.b64encode(stored.getvalue()).decode()))
    cvat = '<mask label="a" rle="1, 4, 1" left="10" top="20" width="3" height="2"/>'

    # Label Studio packs runs of RGBA bytes: here each has 16 bits of length and 8 of value.
    values = np.repeat(expected.ravel() * 255, 4)
    cuts = sorted({0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), 50_000, len(values)})
    runs = (f"111{end - start - 1:016b}{values[start]:08b}" for start, end in pairwise(cuts))
    bits = f"{len(values):032b}{7:05b}{'1111' * 4}{''.join(runs)}"
    rle = [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]
    brush = {"original_width": 200, "original_height": 100, "value": {"rle": rle, "brushlabels": ["a"]}}
    files = {
        "a.json": labelme(drawn),
        "b.xml": f'<annotations><image name="a.jpg" width="200" height="100">{cvat}</image></annotations>',
        "c.json": [{"data": {"image": "a.jpg"}, "annotations": [{"result": [brush]}]}],
    }
    for name in files:
        np.testing.assert_array_equal(first_mask(lay_out(tmp_path, files) / name), expected)
        assert objects_of(tmp_path / name) == [("a", [10, 20, 13, 22])]


def test_cvat_turns_about_the_centre_and_keeps_its_declared_order(tmp_path):
    labels = "".join(
        f"<label><name>{name}</name><type>{kind}</type></label>"
        for name, kind in [("z", "any"), ("p", "points"), ("a", "any")]
    )
    drawn = (
        '<box label="a" xtl="80" ytl="40" xbr="120" ybr="60" rotation="90"/><tag label="day"/>'
        '<ellipse label="z" cx="50" cy="50" rx="20" ry="10"/><points label="p" points="1,1"/>'
    )
    image = f'<image name="a.jpg" width="200" height="100">{drawn}</image>'
    lay_out(
        tmp_path,
        {"annotations.xml": f"<annotations><meta><job><labels>{labels}</labels></job></meta>{image}</annotations>"},
    )
    assert objects_of(tmp_path) == [("a", [90, 30, 110, 70]), ("z", [30, 40, 70, 60])]
    assert splits_of(tmp_path)[""].classes.names == ["z", "a"]
    assert "annotations.xml, a.jpg, shape 3: it is a <points>" in render(check_dataset(tmp_path).findings)


def region(identity="r", **value):
    return {"id": identity, "original_width": 200, "original_height": 100, "value": value}


def test_label_studio_turns_about_a_corner_and_has_one_annotation_for_a_task(tmp_path):
    box = {"x": 50, "y": 20, "width": 10, "height": 40}
    turned = region(**box, rotation=90, rectanglelabels=["turned"])
    apart = [region("s", **box), region("s", **box, labels=["apart"]), region("t", choices=["day"])]
    tasks = [
        {"data": {"img": "/data/local-files/?d=photos/a%20b.jpg"}, "annotations": [{"result": [turned, *apart]}]},
        {
            "data": {"image": "/data/upload/3/0a1b2c3d-c.jpg"},
            "annotations": [
                {"result": [region(**box, rectanglelabels=["truth"])], "ground_truth": True},
                {"result": [region(**box, rectanglelabels=["second opinion"])]},
                {"result": [], "was_cancelled": True},
            ],
        },
        {"data": {"image": "d.jpg"}, "annotations": [], "predictions": [{"result": [turned]}]},
    ]
    lay_out(tmp_path, {"export.json": tasks, "photos/a b.jpg": (), "photos/c.jpg": ()})
    upright = [100, 20, 120, 60]
    assert objects_of(tmp_path) == [("turned", [60, 20, 100, 40]), ("apart", upright), ("truth", upright)]
    assert verdict(tmp_path) == ["note[shape-left-out]"] and check_dataset(tmp_path).summary["images_probed"] == 2

    stored = {**box, "original_width": 200, "original_height": 100}
    lay_out(tmp_path, {"export.json": [{"image": "c.jpg", "bbox": [stored], "label": [{**stored, "labels": ["min"]}]}]})
    assert objects_of(tmp_path) == [("min", upright)]


def via(folder, *regions):
    entries = [{"shape_attributes": outline, "region_attributes": attributes} for outline, attributes in regions]
    return lay_out(folder, {"via.json": {"a.jpg1": {"filename": "a.jpg", "regions": entries}}, "a.jpg": ()})


def rect(x):
    return {"name": "rect", "x": x, "y": 60, "width": 40, "height": -40}


def test_via_shapes_without_a_class_are_one_class(tmp_path):
    def polyline(*xs):
        return {"name": "polyline", "all_points_x": xs, "all_points_y": [10, 10, 50, 12]}

    ellipse = {"name": "ellipse", "cx": 50, "cy": 50, "rx": 20, "ry": 10, "theta": np.pi / 2}
    outlines = [rect(10), ellipse, polyline(10, 50, 50, 11), polyline(10, 50, 90, 130), {"name": "point"}]
    via(tmp_path, *((each, {}) for each in outlines))
    assert objects_of(tmp_path) == [("object", box) for box in ([10, 20, 50, 60], [40, 30, 60, 70], [10, 10, 50, 50])]
    assert check_dataset(tmp_path).summary["lost"] == {"are points or lines": 2}


@pytest.mark.parametrize(
    ("attributes", "classes", "is_in_doubt"),
    [
        ([{"animal": {"cat": True, "dog": False}}, {"animal": {"dog": True}}], ["cat", "dog"], False),
        ([{"by": "me", "animal": "cat"}, {"by": "me", "animal": "dog", "note": ""}], ["cat", "dog"], False),
        ([{"id": 7, "label": "cat"}, {"id": 8, "label": "dog"}], ["cat", "dog"], False),
        ([{"id": 7, "label": "cat"}, {"id": 8, "label": "cat"}], ["cat", "cat"], True),
    ],
)
def test_the_via_attribute_that_holds_the_class(tmp_path, attributes, classes, is_in_doubt):
    via(tmp_path, *((rect(10 * at), each) for at, each in enumerate(attributes)))
    assert [name for name, _ in objects_of(tmp_path)] == classes
    assert verdict(tmp_path) == ["warning[dataset-ambiguous]"] * is_in_doubt
    if is_in_doubt:
        assert verdict(tmp_path, class_from="label") == [] and objects_of(tmp_path, class_from="id")[1][0] == "8"
        with pytest.raises(GuardError, match="values under: id, label"):
            check_dataset(tmp_path, class_from="kind")


@pytest.mark.parametrize(("other", "is_reported"), [("Cat", True), ("cat.", True), ("cats", False), (" cat ", False)])
def test_a_class_that_is_spelt_in_two_ways(tmp_path, other, is_reported):
    via(tmp_path, (rect(10), {"name": "cat"}), (rect(60), {"name": other}))
    assert verdict(tmp_path) == ["warning[category-invalid]"] * is_reported


def png(mode, size, colour, box):
    image = Image.new(mode, size)
    image.paste(colour, box)
    image.save(stored := io.BytesIO(), "PNG")
    return base64.b64encode(stored.getvalue()).decode()


def test_the_masks_and_polygons_of_a_labelme_group_are_one_object(tmp_path):
    def part(x, group):
        return (
            "sofa",
            "mask",
            [[x, 10], [x + 10, 20]],
            ("mask", png("L", (11, 11), 1, (0, 0, 11, 11))),
            ("group_id", group),
        )

    square = ("sofa", "polygon", [[60, 10], [70, 10], [70, 20], [60, 20]], ("group_id", 1))
    lay_out(tmp_path, {"a.json": labelme(part(5, 1), part(100, None), part(40, 1), square), "a.jpg": ()})
    assert objects_of(tmp_path) == [("sofa", [5, 10, 70, 21]), ("sofa", [100, 10, 111, 21])]
    assert first_mask(tmp_path).sum() == 2 * 121 + 100


def test_turned_boxes_in_voc_files(tmp_path):
    turn = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"
    lay_out(tmp_path, {"a.xml": voc_with(("turned", turn.format(90.0)), ("upright", turn.format(0.0))), "a.jpg": ()})
    assert objects_of(tmp_path) == [("turned", [61, 21, 80, 80]), ("upright", [60, 40, 120, 60])]

    box = f"<robndbox><cx>50</cx><cy>50</cy><w>50</w><h>10</h><angle>{np.arctan2(3, 4)}</angle></robndbox>"
    lay_out(tmp_path, {"a.xml": f"<annotation><object><type>robndbox</type><name>a</name>{box}</object></annotation>"})
    (polygon,) = splits_of(tmp_path)[""].records()[0]["annotations"][0]["segmentation"]
    assert polygon == pytest.approx([33, 31, 73, 61, 67, 69, 27, 39]) and verdict(tmp_path) == []


def tasks_with(data, *results, **more):
    return {"export.json": [{"data": data, "annotations": [{"result": list(results)}], **more}]}


def test_no_result_of_label_studio_vanishes(tmp_path):
    bitmask = "data:image/png;base64," + png("RGBA", (200, 100), (0, 0, 0, 255), (10, 20, 30, 50))
    results = [
        region("a", imageDataURL=bitmask, bitmasklabels=["car"]),
        region("b", vertices=[], vectorlabels=["car"]),
        region("c", spline=[1, 2]),
        {"type": "choices", "from_name": "weather", "value": {"choices": ["rain"]}},
        {"type": "relation", "from_id": "a", "to_id": "b"},
    ]
    lay_out(tmp_path, tasks_with({"image": "a.jpg"}, *results, predictions=[{}]) | {"a.jpg": ()})
    assert objects_of(tmp_path) == [("car", [10, 20, 30, 50])] and first_mask(tmp_path).sum() == 600
    assert check_dataset(tmp_path).summary["lost"] == {"are of a kind that is not read": 2}
    assert 'the fields "predictions" (1), "weather" (1), "relation" (1)' in not_checked(tmp_path)


def on(tag, x, **more):
    return {**region(f"{tag}{x}", x=x, y=10, width=10, height=10, labels=["car"]), "to_name": tag, **more}


def lefts(folder, **choices):
    records = splits_of(folder, **choices)[""].records()
    return {each["file_name"][-5]: [round(box["bbox"][0]) for box in each["annotations"]] for each in records}


@pytest.mark.parametrize(
    ("data", "results"),
    [
        ({"left": "a.jpg", "right": "b.jpg"}, [on("right", 30), on("left", 10)]),
        ({"image1": "a.jpg", "image2": "b.jpg", "mask": "c.jpg"}, [on("img-2", 30), on("img-1", 10)]),
        ({"pages": ["a.jpg", "b.jpg"]}, [on("image", 30, item_index=1), on("image", 10, item_index=0)]),
    ],
    ids=["by name", "by a like name", "by index"],
)
def test_a_region_goes_to_its_own_image(tmp_path, data, results):
    lay_out(tmp_path, tasks_with(data, *results) | {"a.jpg": (), "b.jpg": ()})
    assert lefts(tmp_path) == {"a": [20], "b": [60]} and verdict(tmp_path) == []


def test_an_image_that_the_export_does_not_tell(tmp_path):
    data = {"small": "a.jpg", "large": "b.jpg"}
    lay_out(tmp_path, tasks_with(data, on("view", 10)) | {"a.jpg": (), "b.jpg": ()})
    assert lefts(tmp_path) == {"a": [20]} and "--image-from" in check_dataset(tmp_path).findings[0].fix
    assert lefts(tmp_path, image_from="large") == {"b": [20]}
    assert verdict(tmp_path, image_from="large") == ["note[image-unlabelled]"]
    lay_out(tmp_path, tasks_with(data, on("one", 10), on("two", 30)))
    assert lefts(tmp_path) == {"a": []} and verdict(tmp_path)[0] == "error[dataset-ambiguous]"


def test_a_large_cvat_file_is_read_without_its_tree(tmp_path):
    note = f'<tag label="day"><attribute name="note">{"x" * 100_000}</attribute></tag>'
    image = '<image name="{}.jpg" width="200" height="100"><box label="a" xtl="1" ytl="1" xbr="9" ybr="9"/>{}</image>'
    lay_out(tmp_path, {"a.xml": f"<annotations>{''.join(image.format(at, note) for at in range(200))}</annotations>"})
    tracemalloc.start()
    try:
        objects, (_, peak) = objects_of(tmp_path / "a.xml"), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(objects) == 200 and peak < (16 << 20) / 4 < (tmp_path / "a.xml").stat().st_size / 4
