"""Recognises the exceptions of detectron2 whose cause a rule can name."""

import re
import traceback
from dataclasses import replace
from typing import Any

from d2_ddp_guard.core import YACS, Finding, Vocabulary
from d2_ddp_guard.data.probing import probe_image
from d2_ddp_guard.data.readers.records import table_from_records
from d2_ddp_guard.data.rules import images
from d2_ddp_guard.data.rules.masks import MASKS_MISSING
from d2_ddp_guard.integrations.d2.config import value_at
from d2_ddp_guard.integrations.d2.loading.fields import explain_fields
from d2_ddp_guard.step.rules.losses import predictions_not_finite
from d2_ddp_guard.step.rules.regions import anchors_cannot_be_built

_ANCHOR_KEYS = ("MODEL.ANCHOR_GENERATOR.SIZES", "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS")
_IMAGE_FAULTS = {
    images.IMAGE_MISSING.id: "cannot be found",
    images.IMAGE_UNREADABLE.id: "cannot be read",
    images.IMAGE_SIZE_MISMATCH.id: "differs from its declared size",
}


def raised_in(error: BaseException, folder_or_file: str) -> bool:
    """True if the path of any frame in the traceback of `error` contains `folder_or_file`."""
    return any(folder_or_file in frame.filename for frame in traceback.extract_tb(error.__traceback__))


def explain_building(error: Exception, cfg: Any) -> list[Finding]:
    """Returns a finding if building the model raised `error` because of the anchor settings."""
    is_count = isinstance(error, AssertionError) and "number of anchors" in str(error)
    if not (is_count or raised_in(error, "detectron2/modeling/anchor_generator.py")):
        return []
    levels = "MODEL.RETINANET.IN_FEATURES" if cfg.MODEL.META_ARCHITECTURE == "RetinaNet" else "MODEL.RPN.IN_FEATURES"
    return [anchors_cannot_be_built(str(error), [f"{key} is {value_at(cfg, key)}" for key in (*_ANCHOR_KEYS, levels)])]


def explain_loading(error: BaseException, file_name: str) -> list[Finding]:
    """Returns findings if a mapper raised `error` because `file_name` is missing, unreadable or of the wrong size."""
    declared = re.search(r"Mismatched image shape.*expect \((\d+), (\d+)\)", str(error))
    if not (declared or isinstance(error, (OSError, SyntaxError))):  # Pillow raises the latter on a broken PNG
        return []
    probe = probe_image(file_name, decode=True)
    if probe.missing and file_name not in str(error):  # a mapper of the user's may read from elsewhere
        return []
    width, height = map(int, declared.groups()) if declared else (None, None)
    table = table_from_records([{"file_name": file_name, "width": width, "height": height}], name="this step")
    findings = [fault.finding for fault in images.check_images(table, {0: probe}, {})]
    return [replace(each, message=f"{file_name} {_IMAGE_FAULTS[each.rule]}") for each in findings]


def explain_step(error: BaseException, terms: Vocabulary = YACS) -> list[Finding]:
    """Returns the cause of an exception in a step: missing masks, non-finite predictions or a bad sample field."""
    if "Cannot find field 'gt_masks'" in str(error) and raised_in(error, "roi_heads/mask_head.py"):
        fix = (
            f'have your mapper keep each "segmentation", so that its Instances hold gt_masks; or set {terms.masks_off}'
        )
        return [MASKS_MISSING.finding("the mask head got a sample that has objects but no gt_masks", fix=fix)]
    if isinstance(error, FloatingPointError) and "Training has diverged" in str(error):
        return [predictions_not_finite("the proposal generator")]
    if isinstance(error, AssertionError) and "Box tensor contains infinite or NaN" in str(error):
        return [predictions_not_finite("the box head")] if raised_in(error, "cascade_rcnn.py") else []
    return explain_fields(error, terms)
