"""A stored pickle of a `GuardedMapper` may name `Vocabulary` as `Terms` in this module, so it must be found here."""

from d2_ddp_guard.core.vocabulary import Vocabulary

Terms = Vocabulary
