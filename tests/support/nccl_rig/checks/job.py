"""Checks a job of several ranks against one process on the CPU, on each backend that is named as an argument."""

import os
import sys

import torch
import torch.distributed as dist
from running import run_checks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.testing import assert_close

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RANKS = range(SIZE)


def model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh()) for _ in RANKS))


def batch(rank):
    return torch.randn(4, 16, generator=torch.Generator().manual_seed(rank))


def trained(module, inputs):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.mse_loss(module(inputs), inputs).backward()
        optimizer.step()
    return [parameter.detach() for parameter in module.parameters()]


def reference():
    return trained(model(), torch.cat([batch(rank) for rank in RANKS]))


def check_barrier_before_any_tensor():
    dist.barrier()


def check_ddp():
    ddp = nn.parallel.DistributedDataParallel(model().cuda(), device_ids=[torch.cuda.current_device()])
    assert_close(trained(ddp, batch(RANK).cuda()), reference(), check_device=False)


def check_fsdp2():
    module = model().cuda()
    for part in (*module, module):
        fully_shard(part)
    assert_close([shard.full_tensor().cpu() for shard in trained(module, batch(RANK).cuda())], reference())


def check_pipeline():
    whole, part = model(), model()[RANK].cuda()
    nn.functional.mse_loss(whole(batch(0)), batch(1)).backward()
    stage = PipelineStage(part, RANK, SIZE, torch.device("cuda", torch.cuda.current_device()))
    schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
    schedule.step(*[batch(0).cuda()] * (RANK == 0), target=batch(1).cuda())
    assert_close(part[0].weight.grad.cpu(), whole[RANK][0].weight.grad)


def check_reductions():
    floats, signed = (
        (torch.float32, torch.bfloat16, torch.float16, torch.float64),
        (torch.int8, torch.int32, torch.int64),
    )
    for dtype in (*floats, *signed, torch.uint8):
        count = 2 * SIZE if dtype != torch.bfloat16 else 40_001 * SIZE
        inputs = torch.stack([(torch.arange(count) * (rank + 2)) % 5 - 2 * dtype.is_signed for rank in RANKS]).double()
        expected = [
            (dist.ReduceOp.SUM, inputs.sum(0)),
            (dist.ReduceOp.PRODUCT, inputs.prod(0)),
            (dist.ReduceOp.MIN, inputs.amin(0)),
            (dist.ReduceOp.MAX, inputs.amax(0)),
            (dist.ReduceOp.AVG, inputs.sum(0) / SIZE),
        ]
        if dtype in floats:
            expected.append((dist._make_nccl_premul_sum(0.5), inputs.sum(0) / 2))
        tolerance = {"atol": 0.02, "rtol": 0} if dtype in floats else {}
        for operation, result in expected:
            total, at_root = (inputs[RANK].to("cuda", dtype) for _ in range(2))
            block = total.new_empty(count // SIZE)
            dist.reduce_scatter_single(block, total, operation)
            dist.all_reduce(total, operation)
            dist.reduce(at_root, 0, operation)
            assert_close(total.cpu(), result.to(dtype), **tolerance)
            assert_close(block.cpu(), result.to(dtype).chunk(SIZE)[RANK], **tolerance)
            assert_close(at_root.cpu(), (inputs[RANK] if RANK else result).to(dtype), **tolerance)


def check_a_group_of_one():
    alone, _ = dist.new_subgroups(1)
    values = torch.tensor([2.0, 4.0], device="cuda")
    dist.all_reduce(values, dist.ReduceOp.AVG, alone)
    dist.all_reduce(values, dist._make_nccl_premul_sum(0.5), alone)
    assert values.tolist() == [1, 2]


def check_exchanges():
    mine, received = torch.full((SIZE,), RANK, device="cuda"), torch.empty(SIZE, dtype=torch.int64, device="cuda")
    dist.all_to_all_single(received, mine)
    assert received.tolist() == list(RANKS)

    uneven = received.new_empty(sum(RANKS))
    dist.all_to_all_single(uneven, mine.repeat(RANK), list(RANKS), [RANK] * SIZE)
    assert uneven.tolist() == [rank for rank in RANKS for _ in range(rank)]

    ring = [dist.P2POp(dist.isend, mine, (RANK + 1) % SIZE), dist.P2POp(dist.irecv, received, (RANK - 1) % SIZE)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert received.tolist() == [(RANK - 1) % SIZE] * SIZE

    if RANK < 2:
        (dist.recv if RANK else dist.send)(mine, 1 - RANK)
        assert not mine.any()

    gathered = [None] * SIZE
    dist.gather_object(RANK, None if RANK else gathered)
    assert RANK or gathered == list(RANKS)


def check_a_graph_of_compute_and_collectives():
    values, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.cuda._sleep(1000)
        doubled = values * 2
        dist.all_reduce(doubled)
        total = doubled + 1
    for step in range(3):
        values.fill_(step)
        graph.replay()
        assert total.tolist() == [2 * step * SIZE + 1] * 4
    graph.reset()


if __name__ == "__main__":
    if "--local-rank" in sys.argv:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store, _, _ = next(dist.rendezvous("env://"))
    for backend in (word for word in sys.argv[1:] if not word.startswith("-")):
        dist.init_process_group(backend, store=dist.PrefixStore(backend, store), rank=RANK, world_size=SIZE)
        run_checks(globals(), label=f"{backend} ")
        dist.destroy_process_group()
