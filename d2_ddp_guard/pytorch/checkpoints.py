"""Reads the tensors of a checkpoint, and runs none of the code that it names."""

import os
import pickle
import warnings
import zipfile
from types import SimpleNamespace
from typing import Any

import torch

# A file that cannot be mapped is read whole, at about a second for each gigabyte.
_MOST_BYTES_READ = 1 << 30
_HARMLESS = {
    "collections": {"OrderedDict"},
    "_codecs": {"encode"},
    "torch": {"Size"},
    "torch._utils": {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_parameter"},
    "numpy": {"ndarray", "dtype"},
    **{f"numpy.{core}.multiarray": {"_reconstruct", "scalar"} for core in ("core", "_core")},
    **{f"numpy.{core}.numeric": {"_frombuffer"} for core in ("core", "_core")},
}


class _Inert(dict[Any, Any]):
    """Stands in for any other class or function, such as the config that a trainer has stored."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        """Keeps the attributes as plain data, since those of a pickled module are its weights."""
        self["state"] = state

    __call__ = append = extend = __init__


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if name in _HARMLESS.get(module, ()) else _Inert


_PICKLE = SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)


def read_checkpoint(path: str) -> Any:
    """One that `torch.save` has written, or a .pkl of arrays. Raises whatever a broken file makes `pickle` raise."""
    can_map = zipfile.is_zipfile(path)
    if not can_map and os.path.getsize(path) > _MOST_BYTES_READ:
        raise OSError("it is too large to read a second time")
    with warnings.catch_warnings(), open(path, "rb") as file:
        warnings.simplefilter("ignore")
        if path.endswith(".pkl"):
            return _PICKLE.load(file, encoding="latin1")
        if can_map and any(name.endswith("/constants.pkl") for name in zipfile.ZipFile(file).namelist()):
            raise OSError("it is a TorchScript program")
        return torch.load(path, "cpu", pickle_module=_PICKLE, weights_only=False, mmap=can_map)
