"""Carries the reducer through a backward pass in which some parameters get no gradient.

When a pass starts, the autograd engine already knows which accumulators it will run. The others are run
at once with no gradient, so the reducer finishes in its usual order. A healthy pass is only looked at.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from d2_ddp_guard.ddp import graph
from d2_ddp_guard.pytorch import torch_private


@dataclass
class Pass:
    """One backward pass that reduces gradients. Parameters are known by their index."""

    absent: set[int]
    """Not in the graph below the loss."""
    bare: set[int]
    """Had no `.grad` when the pass began. Known only when accumulators are watched."""
    deferred: bool = False
    """The absent ones may still get a gradient from a nested backward, so they wait for the end."""
    marked: set[int] = field(default_factory=set)
    """Already declared unused to the reducer."""
    ran: set[int] = field(default_factory=set)
    got_gradient: set[int] = field(default_factory=set)
    unfamiliar: set[type] = field(default_factory=set)
    unused: set[int] = field(default_factory=set)
    empty: set[int] = field(default_factory=set)
    """Unused, and with no `.grad` of their own: whatever they hold now, the reducer put there."""


class BackwardWatch:
    """`on_own_gradients` is called before the reducer writes the averages back, and `on_end` gets the pass after
    that. The other callbacks get what the reducer cannot survive, and raise: a parameter that is reduced twice, and
    a change in a graph that was declared `static`."""

    def __init__(
        self,
        parameters: list[torch.nn.Parameter],
        reducer: Any,
        *,
        sparse: set[int],
        flag_on: bool,
        static: bool,
        on_own_gradients: Callable[[], None],
        on_end: Callable[[Pass], None],
        on_twice: Callable[[int], None],
        on_static_change: Callable[[set[int]], None],
    ) -> None:
        self.saw_nested_backward = False
        self.own_gradients_at = 0.0
        self._parameters, self._reducer, self._flag_on, self._static = parameters, reducer, flag_on, static
        self._sparse, self._on_own_gradients = sparse, on_own_gradients
        self._on_end, self._on_twice, self._on_static_change = on_end, on_twice, on_static_change
        self._static_skips: set[int] | None = None
        self._accumulators = [graph.accumulator_of(parameter) for parameter in parameters]
        self._plain_functions: set[type] = set()
        self._roots: list[Any] = []
        self._leaf_hooks: list[Any] = []
        self._pass: Pass | None = None
        self._armed = self._syncing = self._marking = False
        # A hook on every accumulator costs a Python call each. A first pass that is plain removes them.
        self._accumulator_hooks: list[Any] = []
        self._keep_watching = flag_on or static
        self._watch_accumulators()

    def before_forward(self) -> None:
        self._roots, self._pass = [], None
        _remove(self._leaf_hooks)

    def after_forward(self, output: Any, *, syncing: bool) -> None:
        self._syncing = syncing
        if not syncing:
            return
        self._armed = True
        for tensor in graph.tensors_in(output):
            # Editing a view in place discards the view's node, and the hook with it.
            for each in (tensor, torch_private.view_base(tensor)):
                if each is not None and each.grad_fn is not None:
                    each.grad_fn.register_prehook(self._on_output)
                    self._roots.append(each.grad_fn)
            if tensor.requires_grad and tensor.grad_fn is None:
                self._leaf_hooks.append(tensor.register_hook(self._on_output))
        if not self._roots:
            self._watch_accumulators()

    def release_graph(self) -> None:
        """Or it would live, with whatever it has not freed, until the next forward."""
        self._roots = []

    def close(self) -> None:
        self.before_forward()
        _remove(self._accumulator_hooks)
        self._armed = self._syncing = False

    def _watch_accumulators(self) -> None:
        if not self._accumulator_hooks:
            for index, accumulator in enumerate(self._accumulators):
                self._accumulator_hooks.append(accumulator.register_prehook(partial(self._on_accumulator, index)))

    def _on_output(self, _: Any) -> None:
        # A second pass over one forward is reduced as well; stock DDP would leave it local.
        if self._pass is None and (self._armed or self._syncing):
            self._begin()

    def _on_accumulator(self, index: int, gradients: Any) -> None:
        if self._marking:
            return
        if self._pass is None and self._armed:  # the loss does not come through the outputs alone
            self._keep_watching = True
            self._begin()
        if current := self._pass:
            if not self._static and (index in current.ran or index in current.marked):
                self._on_twice(index)
            if self._static_skips and index in self._static_skips:
                self._on_static_change(self._static_skips - current.absent or {index})
            current.ran.add(index)
            if gradients[0] is not None:
                current.got_gradient.add(index)

    def _begin(self) -> None:
        absent = torch_private.unreached(self._accumulators)
        if absent is None:
            return
        if absent:
            self._keep_watching = True
            self._watch_accumulators()
        watched = self._parameters if self._accumulator_hooks else ()
        current = self._pass = Pass(set(absent), {index for index, each in enumerate(watched) if each.grad is None})
        # Queued before the reducer queues its own callback, so `_end` sees this rank's own gradients.
        torch_private.after_backward(self._end)
        was_armed, self._armed = self._armed, False
        if self._static:
            return
        if absent:
            self._choose_when_to_mark(current)
        unused_now = [] if current.deferred else absent
        if self._flag_on:
            self._let_reducer_mark(current, unused_now)
        else:
            if not was_armed:
                torch_private.arm_again(self._reducer)
            self._mark(current, unused_now)

    def _choose_when_to_mark(self, current: Pass) -> None:
        """Marking late is safe for nested backwards; marking early keeps collectives in step across ranks."""
        functions = graph.custom_functions(self._roots) - self._plain_functions
        graph_is_hidden = not self._roots and len(current.absent) < len(self._parameters)
        if graph_is_hidden or any(map(graph.runs_own_backward, functions)):
            current.deferred = True
        elif not any(map(graph.communicates, functions)):
            current.unfamiliar = functions
            current.deferred = bool(functions)

    def _let_reducer_mark(self, current: Pass, unused: list[int]) -> None:
        """With the flag on, the reducer marks what it does not find below the tensors it is given."""
        # Older torch would leave unreduced a gradient that `no_sync` accumulated, so those are marked here.
        kick = [index for index in unused if index not in current.bare]
        if not kick and len(unused) == len(self._parameters):  # it marks when the first accumulator runs, so one must
            kick = unused[:1]
        current.marked.update(set(unused) - set(kick))
        self._give_sparse_zeros(current.marked)
        expected = [each for index, each in enumerate(self._parameters) if index not in current.marked]
        self._reducer.prepare_for_backward([graph.tie(expected)])
        self._mark(current, kick)

    def _mark(self, current: Pass, unused: list[int]) -> None:
        if unused:
            current.marked.update(unused)
            self._give_sparse_zeros(set(unused))
            self._marking = True
            try:
                graph.tie([self._parameters[index] for index in unused]).backward()
            finally:
                self._marking = False

    def _give_sparse_zeros(self, unused: set[int]) -> None:
        """The reducer cannot make up a sparse gradient."""
        for index in unused & self._sparse:
            parameter = self._parameters[index]
            if parameter.grad is None:
                no_rows = torch.empty((1, 0), dtype=torch.int64, device=parameter.device)
                parameter.grad = torch.sparse_coo_tensor(no_rows, parameter.detach()[:0], parameter.shape)

    def _end(self) -> None:
        current = self._pass
        if current is None:
            return
        if self._accumulator_hooks:
            current.unused = (current.absent | current.ran) - current.got_gradient
            current.empty = current.unused & current.bare
        else:
            current.unused = {index for index, each in enumerate(self._parameters) if each.grad is None}
            current.empty = set(current.unused)
        self.own_gradients_at = time.perf_counter()
        self._on_own_gradients()
        if self._static:
            skips = current.absent - current.ran
            self._static_skips = skips if self._static_skips is None else self._static_skips
            if skips != self._static_skips:
                self._on_static_change(skips ^ self._static_skips)
        if current.absent & current.ran:
            self.saw_nested_backward = True
        else:
            self._plain_functions |= current.unfamiliar
        if current.deferred:
            self._mark(current, sorted(current.absent - current.ran))
        if not self._keep_watching:
            _remove(self._accumulator_hooks)
        self._pass = None
        torch_private.after_backward(partial(self._on_end, current))


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()
