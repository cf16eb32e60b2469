"""Annotations as columns, and the checks on them. No torch."""

from d2_ddp_guard.data.fault import Fault, dataset_check, fault_in, faults_in, file_fault
from d2_ddp_guard.data.geometry import ROUNDING_PIXELS, XYWH, XYWHA, XYXY, Floats, Ints, Mask
from d2_ddp_guard.data.requirements import Head, Requirements
from d2_ddp_guard.data.table import MISSING, Kind, MaskKind, Masks, Table
