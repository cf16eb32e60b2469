"""Follows one forward and backward pass to the module, operation and line where a value stops being finite."""

import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from d2_ddp_guard.core import near
from d2_ddp_guard.pytorch.finite import is_finite, values_of
from d2_ddp_guard.pytorch.walk import tensors_in
from d2_ddp_guard.runtime.objects import replaced

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
# Their results are not computed from their inputs.
_FILLS = ("empty", "full", "fill", "where", "__get__", "__setitem__")
_TAGGED = "d2_ddp_guard"


@dataclass(frozen=True)
class NonFiniteOrigin:
    """Where the first value that is not finite arose."""

    module: str | None
    """Its name, which is empty for the model itself. None if the value came with the batch."""
    kind: str = ""
    in_backward: bool = False
    operation: str = ""
    line: str = ""
    largest_input: float | None = None
    moment: int | None = None
    """Its place among the events of the forward pass, for stopping there."""

    @property
    def place(self) -> str:
        return f"{self.module} ({self.kind})" if self.module else f"the model's own forward ({self.kind})"


class Culprit(FloatingPointError):
    """Raised at the moment that the tracer was asked to stop at."""


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


class Tracer(TorchFunctionMode):
    def __init__(self, model: torch.nn.Module, stop_at: int | None = None) -> None:
        super().__init__()
        self.forward: NonFiniteOrigin | None = None
        self.backward: NonFiniteOrigin | None = None
        self._model, self._stop_at, self._moment = model, stop_at, 0
        self._stack: list[NonFiniteOrigin] = []
        self._operations: dict[str | None, NonFiniteOrigin] = {}
        self._saw_nan = self._busy = self._in_forward = False

    @contextmanager
    def watching_modules(self) -> Iterator[None]:
        """Around both passes: a checkpointed block runs its forward again during backward."""
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    here = NonFiniteOrigin(name, type(module).__name__)
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, here), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    @contextmanager
    def watching_operations(self) -> Iterator[None]:
        with replaced(self, _in_forward=True), self:
            yield

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        outputs = [] if self._busy or not self._stack else _floats(result)
        if outputs:
            name, inputs = getattr(function, "__name__", "an operation"), _floats((args, kwargs))
            self._tag([each for each in inputs if all(each is not output for output in outputs)])
            here = self._event(replace(self._stack[-1], operation=name.strip("_"), line=_users_line()))
            self._tag(outputs, here)
            is_watched = not self._saw_nan and here.module not in self._operations and inputs
            if is_watched and not any(fill in name for fill in _FILLS) and _bad(outputs) and not _bad(inputs):
                self._operations[here.module] = replace(here, largest_input=_largest(inputs))
        return result

    def _enter(self, here: NonFiniteOrigin, _: Any, arguments: Any, keywords: Any) -> None:
        with replaced(self, _busy=True):
            inputs = _floats((arguments, keywords))
            self._tag(inputs)
            self._see(inputs, self._event(self._stack[-1] if self._stack else NonFiniteOrigin(None)))
            self._stack.append(here)

    def _leave(self, _: Any, arguments: Any, output: Any) -> None:
        with replaced(self, _busy=True):
            outputs = _floats(output)
            self._tag(outputs)
            here = self._event(self._stack.pop())
            # An infinity that a module absorbs, such as an attention mask, was meant.
            is_absorbed = self.forward and not self._saw_nan and any(each.requires_grad for each in outputs)
            if is_absorbed and self._in_forward and _bad(_floats(arguments)) and not _bad(outputs):
                self.forward = None
                self._operations.clear()
            self._see(outputs, here)

    def _see(self, tensors: list[torch.Tensor], here: NonFiniteOrigin) -> None:
        if self._in_forward and not self._saw_nan and (bad := _bad(tensors)):
            self.forward = self.forward or self._operations.get(here.module, here)
            self._saw_nan = any(values_of(each).isnan().any() for each in bad)

    def fall_back_on_operations(self) -> None:
        """After an exception: the value may not have left its module yet."""
        self.forward = self.forward or next(reversed(self._operations.values()), None)

    def _event(self, here: NonFiniteOrigin) -> NonFiniteOrigin:
        if not self._in_forward:
            return here
        self._moment += 1
        if self._moment == self._stop_at:
            raise Culprit
        return replace(here, moment=self._moment)

    def _tag(self, tensors: list[torch.Tensor], here: NonFiniteOrigin | None = None) -> None:
        """Notes where the graph's new nodes were made. Those of no operation are custom functions, or scripted."""
        nodes: list[Any] = [each.grad_fn for each in tensors] if self._stack else []
        while nodes:
            node = nodes.pop()
            if node is not None and not hasattr(node, "variable") and _TAGGED not in node.metadata:
                node.metadata[_TAGGED] = True  # a set of the nodes would keep every activation alive
                made_in = here or replace(self._stack[-1], operation=node.name(), moment=self._moment + 1)
                node.register_hook(partial(self._after_node, made_in))
                nodes += [following for following, _ in node.next_functions]

    def _after_node(self, made_in: NonFiniteOrigin, results: Any, given: Any) -> None:
        if self.backward is None and _bad(_floats(results)):
            from_a_hook = {"operation": "a gradient hook on its output", "line": ""} if _bad(_floats(given)) else {}
            self.backward = replace(made_in, in_backward=True, **from_a_hook)  # type: ignore[arg-type]

    def origin(self, bad_gradients: list[str]) -> NonFiniteOrigin | None:
        if not bad_gradients or self.backward:
            return self.backward if bad_gradients else self.forward
        name, owner = bad_gradients[-1], bad_gradients[-1].rpartition(".")[0]
        kind = type(self._model.get_submodule(owner)).__name__
        return NonFiniteOrigin(owner, kind, in_backward=True, operation=f"a hook on the gradient of {name}")


def _floats(value: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(value) if each.is_floating_point()]


def _bad(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in tensors if not is_finite(each)]


def _largest(tensors: list[torch.Tensor]) -> float | None:
    ends = (end for each in tensors if each.numel() for end in values_of(each).aminmax())  # abs() would copy it
    return max((abs(float(end)) for end in ends), default=None)


def _users_line() -> str:
    frame = next((each for each, _ in traceback.walk_stack(sys._getframe()) if is_users(each)), None)
    if frame is None:
        return ""
    source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    path = near(frame.f_code.co_filename.rpartition("-packages/")[2])
    return f"{path}:{frame.f_lineno}" + (f": {source[:100]}" if source else "")
