"""Sees each COCO evaluation in this process, whoever runs it: they all end in `COCOeval.summarize`.

The wrapper is installed once, calls the original first, and is inert once no guard is alive.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data.rules.scores import WORTH_EXPLAINING, mismatch
from d2_ddp_guard.data.scoring import ScoreComparison

_MODULE = "pycocotools.cocoeval"
_wrappers: set[Callable[..., Any]] = set()
_watches: list[Callable[[], "ScoreWatch | None"]] = [lambda: None]
"""The last one is in force."""


class ScoreWatch:
    """The newest one explains low scores for as long as it lives, so also those of an evaluation after training."""

    def __init__(self, run: Callable[..., Any], report: Callable[[Sequence[Finding]], None]) -> None:
        """`run(label, check, *arguments)` calls a check that may break."""
        self._run, self._report, self._has_spoken = run, report, False
        module = sys.modules.get(_MODULE)
        kinds = [module.COCOeval] if module and module.__name__ == _MODULE else []  # other scorers take its name
        for kind in kinds:
            kinds += kind.__subclasses__()
            if (summarize := vars(kind).get("summarize")) and summarize not in _wrappers:
                kind.summarize = _watched(summarize)
        _watches[0] = weakref.ref(self)

    def saw(self, scorer: Any) -> None:
        if not self._has_spoken and (finding := self._run("the cause of a low score", _judge, scorer)):
            self._has_spoken = True
            self._report([finding])


@contextmanager
def unwatched() -> Iterator[None]:
    _watches.append(lambda: None)
    try:
        yield
    finally:
        _watches.pop()


def _watched(summarize: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(summarize)
    def wrapper(scorer: Any, *arguments: Any, **keywords: Any) -> Any:
        result = summarize(scorer, *arguments, **keywords)
        if watch := _watches[-1]():
            watch.saw(scorer)
        return result

    _wrappers.add(wrapper)
    return wrapper


def _judge(scorer: Any) -> Finding | None:
    comparison = None
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # a subclass may keep other things
        if scorer.params.useCats and 0 <= 100 * scorer.stats[1] < WORTH_EXPLAINING:
            comparison = ScoreComparison.of(scorer.cocoGt, scorer.cocoDt.anns.values())
    return mismatch(comparison) if comparison else None
