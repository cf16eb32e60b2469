"""Guards the runners of mmcv 1, which MMDetection 1 and 2 use."""
