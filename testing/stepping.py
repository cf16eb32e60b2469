"""Takes a detectron2 trainer through its steps one by one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage


@contextmanager
def stepping(trainer: Any) -> Iterator[Callable[[], None]]:
    """What `train` does, but the caller takes each step, so that two trainers can take turns."""
    trainer.storage = storage = EventStorage()

    def step() -> None:
        seed_all_rng(1000 * comm.get_rank() + trainer.iter)
        with storage:
            trainer.before_step()
            trainer.run_step()
            trainer.after_step()
        trainer.iter += 1

    with storage:
        trainer.before_train()
    yield step
    with storage:
        trainer.after_train()
