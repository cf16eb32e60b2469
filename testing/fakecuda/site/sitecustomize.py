"""Puts the simulator under torch when a process imports it: the library must load before, and the patches after."""

import importlib
import importlib.machinery
import sys


class _AroundTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run_torch = spec.loader.exec_module

        def exec_module(module):
            importlib.import_module("testing.fakecuda.library")
            run_torch(module)
            for part in ("runtime", "nccl"):
                importlib.import_module(f"testing.fakecuda.{part}").install()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _AroundTorch())
