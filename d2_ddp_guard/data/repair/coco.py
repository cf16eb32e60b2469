"""Repairs a COCO file's content. What it does not understand, or cannot be sure of, stays as it is."""

import os
from collections.abc import Sequence

from d2_ddp_guard.data import Table
from d2_ddp_guard.data.geometry import BoxReading
from d2_ddp_guard.data.readers import jsonfile
from d2_ddp_guard.data.repair import fields, shapes
from d2_ddp_guard.data.repair.changes import Repair
from d2_ddp_guard.data.repair.loading import content_of
from d2_ddp_guard.runtime.collector import no_collecting


@no_collecting()
def repair(
    table: Table,
    *,
    stored_as: BoxReading | None = None,
    masks_from_boxes: bool = False,
    splits: Sequence[Table] = (),
) -> Repair:
    """Returns the repaired content of the COCO file that `table` was read from.

    Raises GuardError if that is not an instances or a keypoints file.

    `stored_as` states the box format. `splits` are all the files that are repaired together, and must go on numbering
    their classes alike.
    """
    path = str(table.path)
    if table.kind == "panoptic":
        jsonfile.refuse(path, "it is a panoptic file; fix repairs instances and keypoints files")
    data, encoding = jsonfile.read_utf8(path)
    job = Repair(content_of(data, path), path, table.image_folder or _image_folder(table))
    del data  # the file may have gigabytes
    if encoding != "utf-8":
        job.changes["file saved as plain UTF-8"] += 1
    fields.numbers_in_text(job)
    fields.ids(job)
    if len(splits) < 2 or all(each.has_unused_parent for each in splits):
        fields.parent_category(job, is_alone=len(splits) < 2)
    fields.polygons(job)
    shapes.image_files(job)
    shapes.boxes(job, stored_as)
    if masks_from_boxes:
        fields.masks_from_boxes(job)
    fields.evaluation_fields(job, crowd_flags=table.kind == "coco")
    return job


def _image_folder(table: Table) -> str | None:
    """Returns the folder that holds the images, if it is that of the file, or images/ in it."""
    beside = os.path.dirname(table.path or "") or "."
    names = [name for name in table.file_names[:20] if name]
    folders = (beside, os.path.join(beside, "images"))
    return next((each for each in folders if any(os.path.isfile(os.path.join(each, name)) for name in names)), None)
