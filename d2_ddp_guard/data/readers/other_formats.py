"""Names what a JSON file is, when it is not COCO annotations."""

from typing import Any

import msgspec

from d2_ddp_guard.data.readers import jsonfile

_CONVERT = "; export or convert it to COCO first"


def what_it_is(data: bytes, path: str, complaint: str) -> str:
    """`complaint` is the parser's reason for refusing the file as COCO."""
    try:
        top = jsonfile.decode(data, path, list | dict, list[msgspec.Raw] | dict[str, msgspec.Raw])
    except msgspec.ValidationError:
        return "it is not a COCO annotation file: it holds a single value"
    first = next(iter(top.values() if isinstance(top, dict) else top), None)
    inner = _keys_of(first, path)
    if isinstance(top, list):
        if {"image_id", "score"} <= inner:
            return "it is a list of predictions (COCO results), not annotations; give the ground-truth file"
        if "data" in inner or "annotation_id" in inner or "completions" in inner:
            return f"it is a Label Studio export, not COCO{_CONVERT}"
        if {"file_name", "annotations"} <= inner:
            return "it is a list of detectron2 records, not COCO; register it, and check it by name with --import"
        return "it is not a COCO annotation file: its top level is a list, not an object"
    if "regions" in inner or any(key.startswith("_via_") for key in top) or {"project", "metadata"} <= top.keys():
        return f"it is a VIA (VGG Image Annotator) file, not COCO{_CONVERT}"
    if "shapes" in top:
        return f"it is a LabelMe file, not COCO{_CONVERT}"
    return f"it is not a COCO annotation file: {complaint}"


def _keys_of(value: Any, path: str) -> set[str]:
    if isinstance(value, msgspec.Raw) and memoryview(value)[:1] == b"{":
        value = jsonfile.decode(bytes(value), path, dict, dict[str, msgspec.Raw])
    return set(value) if isinstance(value, dict) else set()
