"""Stores annotations as columns and checks them, without torch."""

from d2_ddp_guard.data.fault import Fault, dataset_check, fault_in, faults_in, file_fault
from d2_ddp_guard.data.geometry import ROUNDING_PIXELS, XYWH, XYWHA, XYXY, Floats, Ints, Mask
from d2_ddp_guard.data.requirements import Head, Requirements
from d2_ddp_guard.data.table import MISSING, Kind, MaskKind, Masks, Table
