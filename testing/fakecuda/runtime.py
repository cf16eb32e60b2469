"""`torch.cuda`, for the simulated devices."""

import contextlib
import os
import time
from types import SimpleNamespace

import torch

from testing.fakecuda.library import native
from testing.fakecuda.streams import Event, Stream, index_of, occupy

DEVICES = 2
_MEMORY = 16 << 30
_CYCLES_A_SECOND = 2e9
_started_in = None


def install():
    for part in (_devices(), _streams(), _memory(), _generators()):
        vars(torch.cuda).update(part)
    # detectron2 logs both at start-up.
    torch.cuda.nccl.version = lambda: (2, 27, 0)
    torch.__config__.show = lambda: "simulated CUDA"


def _devices():
    def properties(device=None):
        uuid = f"simulated-{index_of(device)}"
        return SimpleNamespace(name="simulated GPU", uuid=uuid, total_memory=_MEMORY, major=8, minor=0)

    return {
        "_lazy_init": _start,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "is_available": lambda: True,
        "is_initialized": lambda: _started_in == os.getpid(),
        "is_bf16_supported": lambda including_emulation=True: True,
        "device_count": lambda: DEVICES,
        "current_device": lambda: _start() or index_of(),
        "set_device": lambda device: _start() or native.fakecuda_set_device(index_of(device)),
        "get_device_properties": properties,
    }


def _start():
    global _started_in
    _started_in = _started_in or os.getpid()


def _exchange_device(index):
    if index < 0:
        return -1
    before = index_of()
    native.fakecuda_set_device(index)
    return before


def _streams():
    return {
        "Stream": Stream,
        "Event": Event,
        "current_stream": Stream,
        "default_stream": Stream,
        "stream": lambda stream: torch.cuda.device(stream.device) if stream else contextlib.nullcontext(),
        "synchronize": lambda device=None: Stream(device).synchronize(),
        "is_current_stream_capturing": lambda: False,
        "set_sync_debug_mode": lambda mode: native.fakecuda_warn_of_reads(mode in (1, "warn")),
        "_sleep": lambda cycles: occupy(index_of(), lambda: time.sleep(cycles / _CYCLES_A_SECOND)),
    }


def _memory():
    def allocated(device=None):
        return native.fakecuda_allocated(index_of(device))

    def limit(fraction, device=None):
        native.fakecuda_limit(index_of(device), int(fraction * _MEMORY))

    return {
        "memory_allocated": allocated,
        "memory_reserved": allocated,
        "max_memory_allocated": lambda device=None: native.fakecuda_peak(index_of(device)),
        "reset_peak_memory_stats": lambda device=None: native.fakecuda_reset_peak(index_of(device)),
        "mem_get_info": lambda device=None: (_MEMORY - allocated(device), _MEMORY),
        "set_per_process_memory_fraction": limit,
        "empty_cache": lambda: None,
    }


def _generators():
    def seed(number, indices):
        # Apart from the CPU's, so that code which restores the wrong generator is found out.
        for index in indices:
            torch.ops.fakecuda.set_rng_state(index, torch.Generator().manual_seed(number ^ 0x5EED).get_state())

    return {
        "manual_seed": lambda number: seed(number, [index_of()]),
        "manual_seed_all": lambda number: seed(number, range(DEVICES)),
        "get_rng_state": lambda device="cuda": torch.ops.fakecuda.get_rng_state(index_of(device)),
        "set_rng_state": lambda state, device="cuda": torch.ops.fakecuda.set_rng_state(index_of(device), state),
    }
