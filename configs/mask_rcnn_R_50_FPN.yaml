_BASE_: faster_rcnn_R_50_FPN.yaml
MODEL:
  MASK_ON: True
  ROI_MASK_HEAD:
    NAME: MaskRCNNConvUpsampleHead
    POOLER_RESOLUTION: 14
    NUM_CONV: 4
