import json
import os
import shlex

import pytest
from detectron2.data.datasets import load_coco_json
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from d2_ddp_guard import check_dataset
from d2_ddp_guard.cli.main import main
from d2_ddp_guard.core import render
from testing.records import edited, every, first, rules
from tests.formats.helpers import coco, lay_out


def corners(each):
    x, y, width, height = each["bbox"]
    return [x, y, x + width, y + height]


def centred(each):
    x, y, width, height = each["bbox"]
    return [x + width / 2, y + height / 2, width, height]


def normalise(coco, convert=centred, **fields):
    sizes = {image["id"]: [image["width"], image["height"]] * 2 for image in coco["images"]}
    every(bbox=lambda each: [a / b for a, b in zip(convert(each), sizes[each["image_id"]], strict=True)], **fields)(
        coco
    )


def swap_sizes(coco):
    for image in coco["images"]:
        image["width"], image["height"] = image["height"], image["width"]


def add_parent(coco):
    every("categories", supercategory="shapes")(coco)
    coco["categories"].insert(0, {"id": 0, "name": "shapes", "supercategory": "none"})


def fix(source, target, *flags):
    return main(["fix", str(source), "-o", str(target), *map(str, flags)])


def perfect_score(path, task):
    truth = COCO(str(path))
    predictions = truth.loadRes([{**each, "score": 1.0} for each in json.loads(path.read_text())["annotations"]])
    scoring = COCOeval(truth, predictions, task)
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return scoring.stats[0]


@pytest.mark.parametrize(
    "edit",
    [
        every(bbox=corners, bbox_mode=0),
        every(bbox=centred),
        normalise,
        every(step=2, id=0),
        every(id=..., area=..., iscrowd=...),
        every(image_id=lambda each: str(each["image_id"]), category_id=lambda each: f"{each['category_id']}.0"),
        every(bbox=lambda each: list(map(str, each["bbox"])), iscrowd="0", area="5"),
        first("images", id="1", file_name="C:\\data\\1.png"),
        swap_sizes,
        every(segmentation=lambda each: each["segmentation"][0]),
        every(segmentation=lambda each: [[1, 2, 3, 4], *each["segmentation"], [1, 2, 3, 4, 5, float("nan")]]),
        add_parent,
    ],
)
def test_the_copy_is_the_original_again_and_scores_in_stock(shapes, tmp_path, capsys, edit):
    def spoil(coco):
        edit(coco)
        every(mine={"kept": [1, "猫"]})(coco)
        coco["extra"] = None

    source, images = edited(shapes, tmp_path, spoil), shapes.parent / "images"
    before = source.read_bytes()
    assert rules(source, images=images, num_classes=3, test_set=True) != []
    assert fix(source, tmp_path / "once.json", "--images", images) == 0 and "these changes" in capsys.readouterr().out
    assert fix(tmp_path / "once.json", tmp_path / "twice.json", "--images", images) == 0
    assert "no changes" in capsys.readouterr().out and source.read_bytes() == before
    assert (tmp_path / "once.json").read_bytes() == (tmp_path / "twice.json").read_bytes()

    fixed = json.loads((tmp_path / "once.json").read_text())
    assert "extra" in fixed and all(each["mine"] == {"kept": [1, "猫"]} for each in fixed["annotations"])
    assert rules(tmp_path / "once.json", images=images, num_classes=3, test_set=True) == []
    assert load_coco_json(str(tmp_path / "once.json"), "") == load_coco_json(str(shapes), "")
    assert (
        perfect_score(tmp_path / "once.json", "bbox")
        == perfect_score(tmp_path / "once.json", "segm")
        == pytest.approx(1)
    )


def test_an_ambiguous_format_needs_the_flag_which_converts_only_once(shapes, tmp_path, capsys):
    source = edited(shapes, tmp_path, every(bbox=[0.3, 0.3, 0.4, 0.4], segmentation=[]))
    assert fix(source, tmp_path / "left.json") == 1 and "--box-format" in capsys.readouterr().out
    assert json.loads((tmp_path / "left.json").read_text()) == json.loads(source.read_text())
    assert fix(source, tmp_path / "once.json", "--box-format", "xyxy") == 0
    assert fix(tmp_path / "once.json", tmp_path / "twice.json", "--box-format", "xyxy") == 0
    assert json.loads((tmp_path / "twice.json").read_text())["annotations"][0]["bbox"] == [38.4, 48, 12.8, 16]


def test_an_object_with_no_valid_polygon_keeps_its_box_and_gets_a_mask_only_when_asked(shapes, tmp_path):
    source = edited(shapes, tmp_path, first(segmentation=[[1, 2, 3, 4]]))
    for name, flags, parts in (("a.json", [], 0), ("b.json", ["--masks-from-boxes"], 1)):
        assert fix(source, tmp_path / name, *flags) == 0 and check_dataset(tmp_path / name).summary["trained_on"] == 33
        assert len(json.loads((tmp_path / name).read_text())["annotations"][0]["segmentation"]) == parts


def test_it_overwrites_neither_its_input_nor_another_file(shapes, tmp_path):
    source = tmp_path / "a.json"
    source.write_text(shapes.read_text(), encoding="utf-16")
    os.link(source, tmp_path / "link.json")
    (tmp_path / "mine.json").write_text("mine")
    targets = [
        (source, "--force"),
        (tmp_path / "link.json", "--force"),
        (tmp_path / "mine.json",),
        (tmp_path / "no" / "x",),
    ]
    assert [fix(source, *target) for target in targets] == [2, 2, 2, 2] and (
        tmp_path / "mine.json"
    ).read_text() == "mine"
    assert fix(source, tmp_path / "mine.json", "--force") == 0 and rules(tmp_path / "mine.json") == []
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.json", "link.json", "mine.json"]


@pytest.mark.parametrize("name", ["via2coco", "taco", "roboflow-dogs", "crowdpose"])
def test_the_repairable_real_sets_pass_afterwards(real_data, tmp_path, name):
    (source,) = (real_data / name).glob("*.json")
    options = {"images": source.parent if name == "via2coco" else None, "num_classes": 1 if "dogs" in name else None}
    assert "error" in {each.severity for each in check_dataset(source, test_set=True, **options).findings}
    assert fix(source, tmp_path / "fixed.json") == 0
    assert set(rules(tmp_path / "fixed.json", test_set=True, **options)) <= {"box-outside-image"}
    assert perfect_score(tmp_path / "fixed.json", "bbox") == pytest.approx(1)


def damaged_rle(coco):
    first(segmentation={"size": [160, 128], "counts": "/9d0l1Th7"})(coco)


def in_camel_case(coco):
    for entries, key, other in (("images", "file_name", "fileName"), ("annotations", "image_id", "imageId")):
        for each in coco[entries]:
            each[other] = each.pop(key)


def add_background(coco):
    coco["categories"].insert(0, {"id": 0, "name": "background"})


@pytest.mark.parametrize(
    ("edit", "is_offered"),
    [
        (first(bbox=["1", "2", "30", "40"], segmentation=[]), True),
        (first(bbox=[1, 2, 3]), False),
        (first(iscrowd="false"), True),
        (first(iscrowd="maybe"), False),
        (first(category_id="1"), True),
        (first(category_id=77), False),
        (first("images", width="128"), True),
        (first("images", width=...), False),
        (first("images", file_name=...), False),
        (first(segmentation=[[[1, 1], [9, 1], [9, 9]]], bbox=[1, 1, 8, 8]), True),
        (first(segmentation="none"), False),
        (first(bbox=[0.1, 0.1, 0.2, 0.2], segmentation=[]), False),
        (damaged_rle, False),
        (in_camel_case, False),
        (add_parent, True),
        (add_background, False),
    ],
)
def test_it_is_offered_exactly_where_it_helps(shapes, tmp_path, edit, is_offered):
    source = edited(shapes, tmp_path, edit)
    finding = check_dataset(source, num_classes=3).findings[0]
    fix(source, tmp_path / "copy.json")
    is_mended = finding.rule not in rules(tmp_path / "copy.json", num_classes=3)
    assert ("d2-guard fix" in finding.fix) == is_mended == is_offered


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (in_camel_case, 'has "fileName" where'),
        (in_camel_case, 'has "imageId" where'),
        (damaged_rle, "cannot be decoded"),
    ],
)
def test_where_it_cannot_help_the_cause_is_named(shapes, tmp_path, edit, said):
    assert said in render(check_dataset(edited(shapes, tmp_path, edit)).findings)


def roboflow(folder, parent_is_used_in=None):
    for split in ("train", "valid"):
        content = coco("cat", "dog")
        add_parent(content)
        content["annotations"][0] |= {"id": 0, "category_id": int(split != parent_is_used_in), "bbox": [1, 1, 9, 9]}
        lay_out(folder / split, {"_annotations.coco.json": content, "a.jpg": ()})
    return folder


def classes_in(folder):
    return [[each["name"] for each in json.loads(path.read_text())["categories"]] for path in folder.glob("*/*.json")]


@pytest.mark.parametrize("given", [".", "valid/_annotations.coco.json"])
def test_the_printed_command_repairs_all_splits_alike(tmp_path, monkeypatch, given):
    monkeypatch.chdir(roboflow(tmp_path / "my set"))
    (command,) = {each.fix.partition("or run: d2-guard ")[2] for each in check_dataset(given, test_set=True).findings}
    assert main(shlex.split(command)) == 0 and classes_in(tmp_path / "my set.fixed") == [["cat", "dog"]] * 2
    assert check_dataset(tmp_path / "my set.fixed", images=".", num_classes=2, test_set=True).findings == []
    assert fix(".", "./", "--force") == 2 and classes_in(tmp_path / "my set") == [["shapes", "cat", "dog"]] * 2


def test_a_parent_category_that_one_split_uses_stays_in_all(tmp_path):
    assert fix(roboflow(tmp_path / "set", parent_is_used_in="train"), f"{tmp_path}/copy/") == 0
    assert classes_in(tmp_path / "copy") == [["shapes", "cat", "dog"]] * 2


def test_a_printed_command_keeps_the_flags_that_were_given(tmp_path):
    rows = "photo,kind,xmin,ymin,xmax,ymax\n" + "".join(f"a,cat,{15 * n},50,12,20\n" for n in range(1, 12))
    lay_out(tmp_path, {"set/t.csv": rows, "elsewhere/a.jpg": ()})
    (finding,) = check_dataset(tmp_path / "set", images=tmp_path / "elsewhere", image_from="photo").findings
    assert f"--images {tmp_path}/elsewhere --image-from photo --box-format" in finding.fix
