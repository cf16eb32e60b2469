"""The compiled half of the simulator. Calls into it release the GIL."""

import ctypes
import os

native = ctypes.CDLL(os.environ["FAKECUDA_LIBRARY"], ctypes.RTLD_GLOBAL)
native.fakecuda_allocated.restype = native.fakecuda_peak.restype = ctypes.c_long
native.fakecuda_set_device.restype = native.fakecuda_limit.restype = native.fakecuda_reset_peak.restype = None
native.fakecuda_limit.argtypes = [ctypes.c_int, ctypes.c_long]
