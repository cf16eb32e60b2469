"""Reads a built model's test-time settings, with the keys that set them in a yacs config or a LazyConfig."""

from typing import Any

from detectron2 import modeling
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.modeling.roi_heads.rotated_fast_rcnn import RotatedFastRCNNOutputLayers

from d2_ddp_guard.data.requirements import Inference, Setting
from d2_ddp_guard.integrations.d2.config import value_at

_OUTPUTS = {
    modeling.GeneralizedRCNN: {"instances"},
    modeling.RetinaNet: {"instances"},
    FCOS: {"instances"},
    modeling.ProposalNetwork: {"proposals"},
    modeling.SemanticSegmentor: {"sem_seg"},
    modeling.PanopticFPN: {"instances", "sem_seg", "panoptic_seg"},
}


def inference_of(model: Any, cfg: Any) -> Inference:
    """Returns the outputs, score and NMS thresholds, and detection limits of a stock model at test time.

    For a user's model it returns an empty `Inference`, since that model may use these settings in its own way.
    """
    if type(model) not in _OUTPUTS:
        return Inference()

    def setting(key: str, argument: str, value: float) -> Setting:
        return Setting(key if value_at(cfg, key) == value else f"model.{argument}", value)

    caps, thresholds = [], []
    if isinstance(rpn := getattr(model, "proposal_generator", None), RPN):
        before, after = rpn.pre_nms_topk[False], rpn.post_nms_topk[False]
        per_level = setting("MODEL.RPN.PRE_NMS_TOPK_TEST", "proposal_generator.pre_nms_topk[1]", before)
        caps.append(Setting(per_level.key, before * len(rpn.in_features)))
        caps.append(setting("MODEL.RPN.POST_NMS_TOPK_TEST", "proposal_generator.post_nms_topk[1]", after))
    # Of a cascade's predictors, the last one's settings count.
    deciders = [each for each in model.named_modules() if isinstance(each[1], FastRCNNOutputLayers)]
    name, decider = deciders[-1] if deciders else ("", model)
    section, path = ("ROI_HEADS", f"{name}.") if deciders else ("RETINANET", "")
    path = path.replace("box_predictor", "box_predictors") if len(deciders) > 1 else path
    for key, argument in (("SCORE_THRESH_TEST", "test_score_thresh"), ("NMS_THRESH_TEST", "test_nms_thresh")):
        is_stock = type(decider).__module__.startswith("detectron2.") and hasattr(decider, argument)
        found = setting(f"MODEL.{section}.{key}", path + argument, getattr(decider, argument)) if is_stock else None
        thresholds.append(found)
    if most := getattr(model, "test_topk_candidates", None):
        per_level = setting("MODEL.RETINANET.TOPK_CANDIDATES_TEST", "test_topk_candidates", most)
        caps.append(Setting(per_level.key, most * len(model.head_in_features)))
    is_rotated = isinstance(decider, RotatedFastRCNNOutputLayers)
    return Inference(frozenset(_OUTPUTS[type(model)]), is_rotated, thresholds[0], thresholds[1], tuple(caps))
