"""Declares the rule for a sample that lacks a field which the model reads, or holds it in the wrong form."""

from d2_ddp_guard.core import Rule

SAMPLE_INVALID = Rule(
    "sample-invalid",
    "error",
    cause="What a mapper, a loader or a hook hands the model lacks a field that this model trains on, or holds it in "
    "the wrong form: the image, ground truth, masks, keypoints, semantic labels, proposals or rotated boxes.",
    unguarded="An `AssertionError` with no text, `Cannot find field 'gt_boxes' in the given Instances!`, "
    "`'NoneType' object has no attribute`, or `Failed to use mask_format=='polygon'`.",
    remedy="Supply the field through the record key, mapper argument or loader that the finding names.",
)
