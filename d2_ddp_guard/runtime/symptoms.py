"""Recognises the errors that torch raises on a healthy rank when a peer or a device has been lost."""

import re

_LOST_PEER = re.compile(
    r"closed by peer|reset by peer|Broken pipe|Socket (unexpectedly )?closed|Read error|Write error"
    r"|ncclRemoteError|remote process exited|communicator was aborted"
)
_DEVICE_FAULT = re.compile(
    r"CUDA(?: error|\]): (device-side assert|an illegal (memory access|instruction)|misaligned address"
    r"|unspecified launch failure)"
    r"|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED"  # what a library says if it is the first to meet the fault
)


def is_symptom(error: BaseException) -> bool:
    """True if `error` is a lost connection, which is what a rank sees when another has failed."""
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))


def is_device_fault(error: BaseException) -> bool:
    """True if a kernel has failed. Every later call to the device then fails too."""
    return isinstance(error, RuntimeError) and bool(_DEVICE_FAULT.search(str(error)))
