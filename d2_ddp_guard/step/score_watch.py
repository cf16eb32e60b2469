"""Sees each COCO evaluation in this process, whoever runs it: they all end in `COCOeval.summarize`.

The wrapper calls the original first, and is removed once no guard is alive.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data.rules.scores import WORTH_EXPLAINING, mismatch
from d2_ddp_guard.data.scoring import ScoreComparison
from d2_ddp_guard.runtime import patches
from d2_ddp_guard.runtime.boundary import Boundary, contained, shared
from d2_ddp_guard.runtime.registry import Holder

_MODULE = "pycocotools.cocoeval"
_watches: list[Callable[[], "ScoreWatch | None"]] = [lambda: None]
"""The last one is in force."""


class ScoreWatch:
    """Explains low scores for as long as it is the newest and lives, so also those of an evaluation after training."""

    def __init__(
        self, run: Callable[..., Any], report: Callable[[Sequence[Finding]], None], boundary: Boundary
    ) -> None:
        """Takes `run(label, check, *arguments)`, which calls a check that may break."""
        self._run = run
        self._report = report
        self._boundary = boundary
        self._has_reported = False
        _watches[0] = weakref.ref(self)

    def watch(self, holder: Holder) -> None:
        """Wraps `summarize` of pycocotools' scorer and of its subclasses, until this object is dropped."""
        module = sys.modules.get(_MODULE)
        kinds = [module.COCOeval] if module and module.__name__ == _MODULE else []  # other scorers take its name
        weakref.finalize(self, shared.call, holder.release).atexit = False
        for kind in kinds:
            kinds += kind.__subclasses__()
            if "summarize" in vars(kind):
                holder.wrap_attribute(patches.COCO_SCORES, kind, "summarize", _summarize)

    @contained
    def saw(self, scorer: Any) -> None:
        if not self._has_reported and (finding := self._run("the cause of a low score", _judge, scorer)):
            self._has_reported = True
            self._report([finding])


@contextmanager
def unwatched() -> Iterator[None]:
    """Hides the evaluations within a block, which are the guard's own."""
    _watches.append(lambda: None)
    try:
        yield
    finally:
        _watches.pop()


@shared.wrapper
def _summarize(summarize: Callable[..., Any], scorer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    result = summarize(scorer, *arguments, **keywords)
    if watch := _watches[-1]():
        watch.saw(scorer)
    return result


def _judge(scorer: Any) -> Finding | None:
    comparison = None
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # a subclass may keep other things
        if scorer.params.useCats and 0 <= 100 * scorer.stats[1] < WORTH_EXPLAINING:
            comparison = ScoreComparison.of(scorer.cocoGt, scorer.cocoDt.anns.values())
    return mismatch(comparison) if comparison else None
