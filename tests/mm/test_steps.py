import os

import numpy as np
import pytest

from d2_ddp_guard.distributed.stopping import deadlocks
from testing import own_checks
from tests.mm import NEEDS_MMDET

pytestmark = NEEDS_MMDET

BY_ITERATION = {"train_cfg": {"_delete_": True, "type": "IterBasedTrainLoop", "max_iters": 5, "val_interval": 2}}
BY_ITERATION |= {"train_dataloader.sampler.type": "InfiniteSampler", "default_hooks.checkpoint.by_epoch": False}
HEALTHY = {
    "epochs": {"model.bbox_head.type": "FaultyHead", "model.bbox_head.fault": "NaN metric"},
    "accumulation": {**BY_ITERATION, "optim_wrapper.accumulative_counts": 2, "optim_wrapper.type": "AmpOnCpu"},
}


def train(rank, shapes, way="guard", overrides=None, hooks=(), spoil=None, **wrapper):
    from tests.mm import runners

    cfg = runners.config(shapes, overrides)
    cfg.custom_hooks += list(hooks)
    runners.before_packing(cfg, **({"type": "Spoil", "how": spoil} if spoil else {"type": "Noise"}))
    if way != "guard":
        runners.without_guard(cfg, keep_hook=way == "hook alone", **wrapper)
    return runners.finish(cfg)


def with_head(fault, **more):
    return {"model.bbox_head.type": "FaultyHead", "model.bbox_head.fault": fault, **more}


@pytest.mark.parametrize(
    ("case", "size", "ways"),
    [("epochs", 2, ["guard", "hook alone"]), ("accumulation", 2, ["guard"]), ("accumulation", 1, ["guard"])],
)
def test_guard_on_equals_guard_off(ranks, shapes, case, size, ways):
    hooks = [{"type": "EMAHook"}] if size == 1 or case == "epochs" else []
    stock = ranks(train, shapes, "stock", HEALTHY[case], hooks, size=size).results
    for way in ways:
        job = ranks(train, shapes, way, HEALTHY[case], hooks, size=size)
        assert job.results == stock
        assert job.rules(0) == job.rules(size - 1) == []


def test_an_unused_layer_trains_as_with_the_flag_on(ranks, shapes):
    overrides = with_head("unused layer", **{"optim_wrapper.accumulative_counts": 2})
    job = ranks(train, shapes, "hook alone", overrides)
    assert job.results == ranks(train, shapes, "stock", overrides, find_unused_parameters=True).results
    assert job.rules() == ["unused-parameters"] and "bbox_head.fc1" in job.finding("unused-parameters").message


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_nan_loss_on_one_rank_stops_both_before_it_is_saved(ranks, shapes, accumulate):
    job = ranks(train, shapes, overrides=with_head("NaN loss", **{"optim_wrapper.accumulative_counts": accumulate}))
    finding = job.stopped_by("loss-not-finite")
    assert (finding.rank, finding.iteration) == (1, 4) and "loss_bbox is nan" in finding.message
    assert finding.examples[0]["file_name"].endswith(".png")
    assert [path.name for path in (job.folder / "out").glob("*.pth")] == ["epoch_1.pth"]


def test_a_nan_gradient_is_traced_to_its_rank_though_it_is_clipped(ranks, shapes):
    finding = ranks(train, shapes, overrides=with_head("NaN gradient")).stopped_by("gradient-not-finite")
    assert (finding.rank, finding.iteration) == (1, 4) and "GUARD." not in finding.fix


def meet_alone(rank, shapes):
    from mmengine.dist import barrier
    from mmengine.hooks import Hook
    from mmengine.registry import HOOKS

    @HOOKS.register_module()
    class Lonely(Hook):
        def after_train_iter(self, runner, **_):
            if (rank, runner.iter) == (0, 1):
                barrier()

    deadlocks.BLOCKED_FOR = 0.5
    train(rank, shapes, hooks=[{"type": "Lonely"}])


def test_a_collective_in_one_ranks_hook_is_named(ranks, shapes):
    finding = ranks(meet_alone, shapes).stopped_by("collective-mismatch")
    assert finding.rank == 0 and "mmengine.dist.barrier in after_train_iter" in finding.evidence[0]


def brighten(rank, shapes, replay=False):
    from d2_ddp_guard.cli.main import main
    from tests.mm import runners

    if replay:
        os.chdir(replay)
        words = ["replay", "out", "--config-file", str(runners.CONFIG)]
        return main(words), main([*words, "model.bbox_head.loss_bbox.type=L1Loss", "model.neck.type=NoSuchNeck"])
    return train(rank, shapes, overrides={"model.data_preprocessor.std": [1e-38] * 3})


def test_an_incident_is_replayed_from_the_users_config(ranks, shapes):
    job = ranks(brighten, shapes, size=1)
    assert "--config-file" in job.stopped_by("loss-not-finite").replay
    again = ranks(brighten, shapes, job.folder, size=1)
    assert again.results == [(1, 2)] and ".png" in again.output() and "NoSuchNeck" in again.output()


def test_a_bad_step_can_be_skipped(ranks, shapes):
    hooks = {"custom_hooks": [{"type": "GuardHook", "on_bad_step": "skip"}], "optim_wrapper.accumulative_counts": 2}
    job = ranks(train, shapes, overrides=with_head("NaN loss", **hooks))
    first, second = (np.frombuffer(each["bbox_head.retina_reg.bias"], np.float32) for each in job.results)
    assert np.isfinite(first).all() and (first == second).all()
    assert 'on_bad_step="skip"' in job.finding("loss-not-finite", rank=1).evidence[-1]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"overrides": with_head("exception")}, "the forward pass: KeyError: 'in the head'"),
        ({"spoil": "exception"}, "data loading: OSError: in the pipeline"),
        ({"hooks": [{"type": "FailInValidation"}]}, "between steps: ValueError: in validation"),
    ],
)
def test_an_exception_on_one_rank_is_the_cause_on_both(ranks, shapes, fault, said):
    job = ranks(train, shapes, **fault)
    finding = job.stopped_by("rank-failed")
    assert finding.rank == 1 and said in finding.message and "closed by peer" not in job.outputs


@pytest.mark.parametrize(("spoil", "rule"), [("label", "num-classes-too-small"), ("NaN box", "box-not-finite")])
def test_a_bad_object_from_the_pipeline_is_dropped(ranks, shapes, spoil, rule):
    job = ranks(train, shapes, spoil=spoil)
    assert job.results[0]["bbox_head.retina_cls.bias"] == job.results[1]["bbox_head.retina_cls.bias"]
    finding = job.finding(rule, rank=1)
    assert (finding.severity, finding.iteration, job.rules(0)) == ("warning", 2, [])
    assert 'on_bad_sample="drop"' in finding.evidence[-1]


def test_settings_come_from_the_config(ranks, shapes):
    overrides = {"custom_hooks": [{"type": "GuardHook", "on_bad_sample": "stop"}]}
    finding = ranks(train, shapes, overrides=overrides, spoil="label").stopped_by("num-classes-too-small")
    assert finding.rank == 1 and "model.bbox_head.num_classes" in finding.fix


def validate_then_resume(rank, shapes):
    from tests.mm import runners

    runners.finish(runners.config(shapes, BY_ITERATION))
    runner = runners.Runner.from_cfg(runners.config(shapes, {**BY_ITERATION, "train_cfg.max_iters": 7, "resume": True}))
    (hook,) = (each for each in runner.hooks if type(each).__name__ == "GuardHook")
    runner.val()
    guard_of_validation = hook.guard
    runner.train()
    progress = hook.guard._session._job.progress
    return guard_of_validation, progress.steps, progress.iteration, "call_hook" in vars(runner)


def test_validation_alone_is_left_alone_and_a_resumed_run_counts_on(ranks, shapes):
    job = ranks(validate_then_resume, shapes)
    assert job.results == [(None, 2, 6, False)] * 2 and job.rules() == []


def installed(rank, *arguments, **keywords):
    from d2_ddp_guard import install

    install()
    return train(rank, *arguments, **keywords)


def test_a_runner_gets_the_hook_under_install(ranks, shapes):
    job = ranks(installed, shapes, "stock", overrides := with_head("unused layer"))
    assert job.results == ranks(train, shapes, "stock", overrides, find_unused_parameters=True).results
    assert job.rules() == ["unused-parameters"]
    assert "guarding RetinaNet on 2 ranks: the dataset as a whole, boxes and labels" in job.output()


def test_a_mean_in_fractions_for_pixels_in_bytes(ranks, shapes):
    fractions = {"model.data_preprocessor.mean": [0.45] * 3, "model.data_preprocessor.std": [0.22] * 3}
    finding = ranks(train, shapes, "guard", fractions, size=1).finding("pixels-mismatch")
    assert "in 0..255" in finding.message and "model.data_preprocessor.mean" in finding.fix


def train_with_own_check(rank, shapes):
    from tests.mm import runners

    cfg = runners.config(shapes, BY_ITERATION)
    next(each for each in cfg.custom_hooks if each["type"] == "GuardHook")["checks"] = [own_checks.NAME]
    runners.finish(cfg)


def test_a_config_names_a_check_of_the_users_own(ranks, shapes):
    own_checks.assert_stopped(ranks(train_with_own_check, shapes))
