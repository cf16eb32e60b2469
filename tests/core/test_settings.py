import pytest
from detectron2.config import get_cfg

from d2_ddp_guard import Finding, GuardHook, add_guard_config
from d2_ddp_guard.core.settings import Settings


def test_the_config_node_holds_the_defaults_and_reads_back():
    cfg = get_cfg()
    add_guard_config(cfg)
    assert Settings().updated(cfg.GUARD) == Settings() and cfg.GUARD.ENABLED is False
    cfg.merge_from_list(["GUARD.IGNORE", "['box-degenerate']", "GUARD.DDP.FIND_UNUSED", "never"])
    cfg.merge_from_list(["GUARD.WATCHDOG.ABORT_AFTER", "5.0"])
    add_guard_config(cfg)
    assert Settings().updated(cfg.GUARD) == Settings(ignore=("box-degenerate",), find_unused="never", abort_after=5)


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"ignore": ["box-degenerat"]}, "unknown rule box-degenerat; did you mean box-degenerate"),
        ({"ignor": []}, "no setting ignor; did you mean ignore"),
        ({"find_unused": True}, "GUARD.DDP.FIND_UNUSED is True; it takes 'auto' or"),
        ({"warn": "box-degenerate", "stop": ["box-degenerate"]}, "more than one"),
        ({"abort_after": -1}, "takes seconds"),
        ({"stop": 3}, "list of rule ids"),
    ],
)
def test_a_wrong_setting_fails_where_it_is_written(keywords, said):
    with pytest.raises(ValueError, match=said):
        GuardHook(**keywords)


def test_policy_silences_demotes_and_promotes():
    rules = {
        "box-degenerate": "warning",
        "bbox-normalized": "error",
        "box-outside-image": "warning",
        "rank-failed": "error",
    }
    settings = Settings(ignore=("box-degenerate",), warn=("bbox-normalized",), stop=("box-outside-image",))
    judged = settings.apply_policy([Finding(rule, severity, "") for rule, severity in rules.items()])
    expected = [("bbox-normalized", "warning"), ("box-outside-image", "error"), ("rank-failed", "error")]
    assert [(each.rule, each.severity) for each in judged] == expected
