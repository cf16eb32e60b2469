from tests.mm import NEEDS_MMDET

pytestmark = NEEDS_MMDET


def load_and_resume(rank, shapes):
    import torch
    from mmengine.runner import Runner

    from tests.mm import runners

    def run(overrides, entry=None):
        runner = Runner.from_cfg(runners.config(shapes, {"train_cfg.val_interval": 9, **overrides}))
        if entry:
            runner.load_or_resume()
            runner.model.load_state_dict(torch.load(overrides["load_from"])[entry])
        runner.train()
        guard = next(hook.guard for hook in runner.hooks if hasattr(hook, "guard"))
        return [f"{each.message} {each.evidence}" for each in guard.findings if each.severity != "note"]

    run({"train_cfg.max_epochs": 1})
    saved, first = torch.load("out/epoch_1.pth"), {"load_from": "out/epoch_1.pth", "work_dir": "later"}
    torch.save({name.replace("backbone", "body"): each for name, each in saved["state_dict"].items()}, "renamed.pth")
    averaged = {name: each * 0.9 if each.ndim > 1 else each for name, each in saved["state_dict"].items()}
    torch.save({"state_dict": saved["state_dict"], "ema": averaged}, "with_ema.pth")
    return {
        "averaged": run({"load_from": "with_ema.pth", "train_cfg.max_epochs": 1}, "ema"),
        "resumed": run({**first, "resume": True}),
        "fine-tuned": run({**first, "train_cfg.max_epochs": 1, "optim_wrapper.optimizer.lr": 1e-5}),
        "past the end": run({"resume": True, "train_cfg.max_epochs": 1}),
        "new rate": run({**first, "resume": True, "optim_wrapper.optimizer.lr": 1e-5}),
        "renamed": run({"load_from": "renamed.pth", "train_cfg.max_epochs": 1}),
    }


def test_what_a_runner_loads_and_resumes(ranks, shapes):
    (told,) = ranks(load_and_resume, shapes, size=1).results
    assert told["resumed"] == told["fine-tuned"] == told["averaged"] == []
    assert "no step is left" in str(told["past the end"]) and "optimizer.lr is 1e-05, but" in str(told["new rate"]), (
        told
    )
    assert '"backbone" in place of "body"' in told["renamed"][0]
