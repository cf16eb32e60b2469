import json
import os

from PIL import Image

from d2_ddp_guard import check_dataset
from d2_ddp_guard.data.readers.choices import Choices
from d2_ddp_guard.data.readers.paths import read_dataset

BOX = "0 0.5 0.5 0.2 0.4\n"
VOC = (
    "<annotation><filename>{}</filename><size><width>200</width><height>100</height></size><object><name>{}</name>"
    "<bndbox><xmin>11</xmin><ymin>21</ymin><xmax>50</xmax><ymax>60</ymax></bndbox></object></annotation>"
)


def lay_out(folder, files):
    """A size stands for an image, and a dict or a list for JSON."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            Image.new("RGB", content or (200, 100)).save(path)
        else:
            text = json.dumps(content) if isinstance(content, (dict, list)) else content
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def labelme(*shapes, image="a.jpg"):
    entries = [
        {"label": label, "shape_type": kind, "points": points, **dict(more)} for label, kind, points, *more in shapes
    ]
    return {"shapes": entries, "imagePath": image, "imageWidth": 200, "imageHeight": 100}


def voc_with(*objects):
    """Each object is a class and more XML. Its box is 20 pixels to the right of the one before."""
    box = "<bndbox><xmin>{}</xmin><ymin>41</ymin><xmax>{}</xmax><ymax>60</ymax></bndbox>"
    entries = (
        f"<object><name>{name}</name>{box.format(41 + 20 * at, 100 + 20 * at)}{more}</object>"
        for at, (name, more) in enumerate(objects)
    )
    return f"<annotation><size><width>200</width><height>100</height></size>{''.join(entries)}</annotation>"


def coco(*names, image="a.jpg"):
    about = {"image_id": 1, "bbox": [10, 20, 40, 40], "area": 1600, "iscrowd": 0}
    return {
        "images": [{"id": 1, "file_name": image, "width": 200, "height": 100}],
        "annotations": [{"id": at, "category_id": at, **about} for at in range(1, len(names) + 1)],
        "categories": [{"id": at, "name": name} for at, name in enumerate(names, 1)],
    }


def splits_of(path, **choices):
    return read_dataset(str(path), Choices(**choices)).splits


def objects_of(path, **choices):
    """The class name and the stored box of each object, in a dataset of one split."""
    (export,) = splits_of(path, **choices).values()
    annotations = [each for record in export.records() for each in record["annotations"]]
    return [(export.classes.names[each["category_id"]], [round(n, 3) for n in each["bbox"]]) for each in annotations]


def images_of(path, **choices):
    """The images of each split, relative to the folder of `path` or to that folder itself, without extensions."""
    top = path if path.is_dir() else path.parent
    return {
        name: sorted(os.path.splitext(os.path.relpath(each["file_name"], top))[0] for each in part.records())
        for name, part in splits_of(path, **choices).items()
    }


def not_checked(path, **options):
    return "\n".join(check_dataset(path, **options).not_checked)


def verdict(path, **options):
    return [f"{each.severity}[{each.rule}]" for each in check_dataset(path, **options).findings]
