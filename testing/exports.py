"""Writes a COCO file's dataset as each labelling tool would export it, with none of the readers' code."""

import csv
import json
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr


def load(annotations):
    """The class names, and each image with its objects: a class name, XYXY corners and a polygon's points."""
    coco = json.loads(Path(annotations).read_text())
    names = {each["id"]: each["name"] for each in sorted(coco["categories"], key=lambda each: each["id"])}
    images = {each["id"]: {**each, "objects": []} for each in coco["images"]}
    for each in coco["annotations"]:
        (x, y, width, height), flat = each["bbox"], (each.get("segmentation") or [[]])[0]
        points = list(zip(flat[0::2], flat[1::2], strict=True))
        images[each["image_id"]]["objects"].append((names[each["category_id"]], (x, y, x + width, y + height), points))
    return list(names.values()), list(images.values())


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def _beside(folder, image, suffix):
    return folder / Path(image["file_name"]).with_suffix(suffix)


def _centred(box):
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]


def _tags(**values):
    return "".join(f"<{tag}>{escape(str(value))}</{tag}>" for tag, value in values.items())


def yolo(folder, names, images, decimals=6):
    _write(folder / "classes.txt", "\n".join(names) + "\n")
    for image in images:
        lines, size = [], (image["width"], image["height"])
        for name, box, points in image["objects"]:
            numbers = [number for point in points for number in point] or _centred(box)
            fractions = (f"{number / size[at % 2]:.{decimals}f}" for at, number in enumerate(numbers))
            lines.append(" ".join([str(names.index(name)), *fractions]) + "\n")
        _write(_beside(folder / "labels", image, ".txt"), "".join(lines))


def labelme(folder, names, images):
    for image in images:
        shapes = [
            {"label": name, "points": points or [box[2:], box[:2]], "shape_type": "polygon" if points else "rectangle"}
            for name, box, points in image["objects"]
        ]
        about = {"imagePath": f"..\\images\\{image['file_name']}", "imageData": None}
        about |= {"imageWidth": image["width"], "imageHeight": image["height"]}
        _write(_beside(folder / "labels", image, ".json"), json.dumps({"version": "5.2.1", "shapes": shapes, **about}))


def labelme_xml(folder, names, images):
    for image in images:
        text = _tags(filename=image["file_name"])
        text += f"<imagesize>{_tags(nrows=image['height'], ncols=image['width'])}</imagesize>"
        for name, (x0, y0, x1, y1), points in image["objects"]:
            outline = "".join(
                f"<pt>{_tags(x=x, y=y)}</pt>" for x, y in points or [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
            )
            kind = "" if points else _tags(type="bounding_box")
            text += f"<object>{_tags(name=name, deleted=0)}{kind}<polygon>{outline}</polygon></object>"
        _write(_beside(folder / "labels", image, ".xml"), f"<annotation>{text}</annotation>")


def voc(folder, names, images):
    for image in images:
        text = f"{_tags(filename=image['file_name'])}<size>{_tags(width=image['width'], height=image['height'])}</size>"
        for name, (x0, y0, x1, y1), _ in image["objects"]:
            box = _tags(xmin=round(x0) + 1, ymin=round(y0) + 1, xmax=round(x1), ymax=round(y1))
            text += f"<object>{_tags(name=name)}<bndbox>{box}</bndbox></object>"
        _write(_beside(folder / "annotations", image, ".xml"), f"<annotation>{text}</annotation>")


def _via_regions(image):
    for name, box, points in image["objects"]:
        x0, y0, x1, y1 = map(round, box)
        outline = {"name": "rect", "x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0}
        if points:
            xs, ys = ([round(each) for each in axis] for axis in zip(*points, strict=True))
            outline = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
        yield {"shape_attributes": outline, "region_attributes": {"kind": name}}


def _via_entries(images, collect):
    return {
        f"{each['file_name']}123": {"filename": each["file_name"], "size": 123, "regions": collect(_via_regions(each))}
        for each in images
    }


def via1(folder, names, images):
    _write(folder / "via_region_data.json", json.dumps(_via_entries(images, lambda each: dict(enumerate(each)))))


def via2(folder, names, images):
    _write(folder / "project.json", json.dumps({"_via_settings": {}, "_via_img_metadata": _via_entries(images, list)}))


def _write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def via_csv(folder, names, images):
    rows = [["filename", "region_id", "region_shape_attributes", "region_attributes"]]
    for image in images:
        regions = list(_via_regions(image)) or [{"shape_attributes": {}, "region_attributes": {}}]
        rows += [[image["file_name"], at, *map(json.dumps, each.values())] for at, each in enumerate(regions)]
    _write_rows(folder / "via_export.csv", rows)


def cvat(folder, names, images):
    labels = "".join(f"<label>{_tags(name=name)}</label>" for name in names)
    text = f"<version>1.1</version><meta><task><labels>{labels}</labels></task></meta>"
    for image in images:
        text += f'<image name={quoteattr(image["file_name"])} width="{image["width"]}" height="{image["height"]}">'
        for name, box, points in image["objects"]:
            corners = 'xtl="{:.2f}" ytl="{:.2f}" xbr="{:.2f}" ybr="{:.2f}"'.format(*box)
            outline = ";".join(f"{x:.2f},{y:.2f}" for x, y in points)
            label = f"label={quoteattr(name)}"
            text += f'<polygon {label} points="{outline}"/>' if points else f"<box {label} {corners}/>"
        text += "</image>"
    _write(folder / "annotations.xml", f"<annotations>{text}</annotations>")


def label_studio(folder, names, images):
    tasks = []
    for image in images:
        results, across, down = [], 100 / image["width"], 100 / image["height"]
        for at, (name, (x0, y0, x1, y1), points) in enumerate(image["objects"]):
            value = {"x": x0 * across, "y": y0 * down, "width": (x1 - x0) * across, "height": (y1 - y0) * down}
            kind = "polygonlabels" if points else "rectanglelabels"
            value = {"points": [[x * across, y * down] for x, y in points]} if points else value
            size = {"original_width": image["width"], "original_height": image["height"]}
            results.append(
                {"id": f"r{at}", "type": kind, "from_name": "label", "value": {**value, kind: [name]}, **size}
            )
        data = {"image": f"/data/upload/1/0a1b2c3d-{image['file_name']}"}
        tasks.append({"annotations": [{"result": results, "was_cancelled": False}], "data": data})
    _write(folder / "project-1.json", json.dumps(tasks))


def createml(folder, names, images):
    def annotation(name, box, _):
        return {"label": name, "coordinates": dict(zip(("x", "y", "width", "height"), _centred(box), strict=True))}

    entries = [{"image": i["file_name"], "annotations": [annotation(*each) for each in i["objects"]]} for i in images]
    _write(folder / "annotations.json", json.dumps(entries))


def table(folder, names, images):
    rows = [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]]
    for image in images:
        objects = [(name, *box) for name, box, _ in image["objects"]] or [[""] * 5]
        rows += [[image["file_name"], image["width"], image["height"], *each] for each in objects]
    _write_rows(folder / "labels.csv", rows)


def table_of_images(folder, names, images):
    rows = [["image_name", "BoxesString", "labels"]]
    for image in images:
        boxes = ";".join(" ".join(map(str, box)) for _, box, _ in image["objects"])
        classes = json.dumps([name for name, _, _ in image["objects"]], ensure_ascii=False)
        rows.append([image["file_name"], boxes or "no_box", classes])
    _write_rows(folder / "labels.csv", rows)


def huggingface(folder, names, images):
    lines = []
    for image in images:
        boxes = [[x0, y0, x1 - x0, y1 - y0] for _, (x0, y0, x1, y1), _ in image["objects"]]
        objects = {"bbox": boxes, "category": [name for name, _, _ in image["objects"]]}
        lines.append(json.dumps({"file_name": f"images/{image['file_name']}", "objects": objects}) + "\n")
    _write(folder / "metadata.jsonl", "".join(lines))


# With the format that each must be taken for, and by how many pixels it rounds.
WRITERS = {
    yolo: ("yolo", 0.01),
    labelme: ("labelme", 1e-5),
    labelme_xml: ("labelme-xml", 1e-5),
    voc: ("voc", 0.5),
    via1: ("via", 0.5),
    via2: ("via", 0.5),
    via_csv: ("via", 0.5),
    cvat: ("cvat", 0.006),
    label_studio: ("label-studio", 1e-5),
    createml: ("createml", 1e-5),
    table: ("csv", 1e-5),
    table_of_images: ("csv", 1e-5),
    huggingface: ("huggingface", 1e-5),
}
WITHOUT_POLYGONS = (voc, createml, table, table_of_images, huggingface)


def export(writer, annotations, folder):
    """The dataset of a COCO file that lies beside its images/, in `folder`, with a link to those."""
    writer(folder, *load(annotations))
    (folder / "images").symlink_to(Path(annotations).parent / "images")
    return folder
