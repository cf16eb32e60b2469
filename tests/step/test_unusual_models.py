"""The guard's own code never fails inside the user's."""

import pytest
import torch

from d2_ddp_guard import Guard
from testing.scripts import Loop, NoGuard

fsdp = pytest.importorskip("torch.distributed.fsdp")


def compile_the_whole_step(rank, guarded):
    loop, graphs = Loop(guarded), []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    loss_of = torch.compile(lambda x: loop.model(x).square().mean(), backend=backend, fullgraph=True)
    for _ in loop.guard.steps(range(4)):
        (loss := loss_of(torch.randn(5, 4))).backward()
        loop.guard.after_backward(loss)
        loop.optimizer.step()
    return loop.weights, len(graphs)


def test_a_function_compiles_as_one_graph_once_and_a_note_says_what_is_not_checked(like_stock):
    assert "inside a compiled function" in like_stock(compile_the_whole_step, size=1).finding("not-checked").message


def train_sharded(rank, guarded, bad=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    for part in (*model, model):
        fsdp.fully_shard(part, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer, guard = torch.optim.Adam(model.parameters()), Guard(model, output_dir="out") if guarded else NoGuard()
    for index in guard.steps(range(3)):
        optimizer.zero_grad()
        (loss := model(torch.full((4,), float("nan") if (rank, index) == bad else rank + 1.0)).sum()).backward()
        guard.after_backward(loss)
        optimizer.step()
    return [each.full_tensor().tolist() for each in model.parameters()]


@pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="this torch has no FSDP2")
def test_a_sharded_model_trains_unchanged_and_still_stops_on_a_bad_loss(like_stock, ranks):
    job = like_stock(train_sharded)
    assert [(each.severity, "sharded" in each.message) for each in job.findings()] == [("note", True)]
    stopped = ranks(train_sharded, True, (1, 1))
    assert stopped.codes == [1, 1] and stopped.rules(0) == stopped.rules(1), stopped.outputs
    assert stopped.rules()[-1] in ("loss-not-finite", "gradient-not-finite")


def train_on_a_mesh(rank, guarded):
    from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor

    torch.manual_seed(0)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    model = distribute_module(torch.nn.Linear(2, 1), mesh)
    optimizer, guard = (
        torch.optim.SGD(model.parameters(), 0.1),
        Guard(model, output_dir="out") if guarded else NoGuard(),
    )
    for batch in guard.steps([distribute_tensor(torch.ones(1, 2), mesh, [Replicate()])] * 2):
        (loss := model(batch).sum()).backward()
        guard.after_backward(loss)
        optimizer.step()
    return model.weight.full_tensor().tolist()


@pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="this torch has no public DTensor")
def test_a_dtensor_loss_is_read(like_stock):
    assert [each.severity for each in like_stock(train_on_a_mesh).findings()] == ["note"]
