"""Hand-built detectron2 records."""

import json
import random

from d2_ddp_guard import check_dataset

XYXY, XYWH, XYWHA = 0, 1, 4


def scatter(count=120, *, seed=0, masks=False, classes=3, size=(640, 480), largest=200):
    """Sound XYWH records: boxes of all sizes, anywhere in their image."""
    draw, records = random.Random(seed), []
    for number in range(count):
        if number % 4 == 0:
            image = len(records)
            records.append(
                {"file_name": f"{image}.jpg", "image_id": image, "width": size[0], "height": size[1], "annotations": []}
            )
        width, height = draw.uniform(8, largest), draw.uniform(8, largest)
        x, y = draw.uniform(0, size[0] - width), draw.uniform(0, size[1] - height)
        annotation = {"bbox": [x, y, width, height], "bbox_mode": XYWH, "category_id": number % classes}
        if masks:
            annotation["segmentation"] = [[x, y, x + width, y, x + width / 2, y + height]]
        records[-1]["annotations"].append(annotation)
    return records


def objects(records):
    return [each for record in records for each in record["annotations"]]


def rewrite(records, convert, **fields):
    for each in objects(records):
        each.update(bbox=list(convert(*each["bbox"])), **fields)
    return records


def with_first(**fields):
    records = scatter()
    objects(records)[0].update(fields)
    for name in [name for name, value in fields.items() if value is ...]:
        del objects(records)[0][name]
    return records


def edited(source, folder, edit=lambda _: None):
    """A copy of a COCO file after `edit(content)`."""
    coco = json.loads(source.read_text())
    edit(coco)
    (folder / "edited.json").write_text(json.dumps(coco))
    return folder / "edited.json"


def every(section="annotations", step=1, **fields):
    """An edit that sets `fields` on every `step`-th entry. A value may be a function of the entry, or ... to delete."""

    def edit(coco):
        for entry in coco[section][::step]:
            entry.update({key: value(entry) if callable(value) else value for key, value in fields.items()})
            for key in [key for key, value in fields.items() if value is ...]:
                del entry[key]

    return edit


def first(section="annotations", **fields):
    return every(section, 10**9, **fields)


def rules(source, **options):
    return [finding.rule for finding in check_dataset(source, **options).findings]
