"""One image cannot show the format of its boxes, so the first ones are judged together."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from d2_ddp_guard.core import Finding

T = TypeVar("T")
_MOST_IMAGES = 128


class FormatPool(Generic[T]):
    """`judge` gets all the images so far, and returns None while it cannot tell. After that the pool costs nothing."""

    def __init__(self, *, is_open: bool = True) -> None:
        self.is_open = is_open
        self._images: list[T] = []

    def add(self, images: Iterable[T], judge: Callable[[Sequence[T]], list[Finding] | None]) -> list[Finding]:
        if not self.is_open:
            return []
        self._images += images
        verdict = judge(self._images)
        if verdict is not None or len(self._images) >= _MOST_IMAGES:
            self.is_open, self._images = False, []
        return verdict or []
