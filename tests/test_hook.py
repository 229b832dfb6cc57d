"""The PyTorch hook, on real gloo processes."""

import sys

from ccld_probe.agent import _ring_format as layout
from lab import free_port
from records import finished, spelled


def run(lab, body, size=2, fresh=False):
    for process in lab.gloo_job(size, body, fresh=fresh, CCLD_RUN="test"):
        assert not process.finish().said
    ranks = lab.read_rings()
    assert not any(rank.pending() for rank in ranks.values())
    return ranks


def test_every_call_is_recorded_once_and_still_gives_its_result(lab):
    ranks = run(
        lab,
        """
        import torch.distributed._functional_collectives as functional
        def mine(count=4): return torch.full((count,), rank + 1.0)
        def empty(count=4): return torch.zeros(count)
        x = mine(); dist.all_reduce(x); assert x[0] == 3
        x = mine(); dist.all_reduce(x, async_op=True).get_future().wait(); assert x[0] == 3
        x = mine().long(); dist.broadcast(x, 1); assert x[0] == 2
        x = mine(); dist.reduce(x, 0); assert rank or x[0] == 3
        parts = [empty(), empty()]; dist.all_gather(parts, mine()); assert parts[1][0] == 2
        x = empty(8); dist.all_gather_into_tensor(x, mine()); assert x[4] == 2
        x = empty(2); dist.reduce_scatter_tensor(x, mine()); assert x[0] == 3
        x = empty(); dist.all_to_all_single(x, mine()); assert x.tolist() == [1, 1, 2, 2]
        dist.gather(mine(), None if rank else parts, 0)
        x = empty(); dist.scatter(x, None if rank else parts, 0); assert x[0] == rank + 1
        dist.barrier()
        dist.monitored_barrier()
        assert functional.reduce_scatter_tensor(mine(), "sum", 0, dist.group.WORLD).tolist() == [3, 3]
        with torch.inference_mode():
            dist.all_reduce(mine(1))
        x = empty()
        if rank == 0:
            dist.send(mine(), 1); dist.send(mine(), 1)
        else:
            dist.recv(x, 0); assert dist.recv(x) == 0 and x[0] == 1
        both = [dist.P2POp(dist.isend, mine(), 1 - rank), dist.P2POp(dist.irecv, x, 1 - rank)]
        assert all(work.wait() for work in dist.batch_isend_irecv(both)) and x[0] == 2 - rank
        """,
        fresh=True,
    )
    collectives = [
        *[("all_reduce", "float32", 16, -1)] * 2,
        ("broadcast", "int64", 32, 1),
        ("reduce", "float32", 16, 0),
        *[("all_gather", "float32", 32, -1)] * 2,
        ("reduce_scatter", "float32", 16, -1),
        ("all_to_all", "float32", 16, -1),
        ("gather", "float32", 16, 0),
        ("scatter", "float32", 16, 0),
        *[("barrier", "other", 0, -1)] * 2,
        ("reduce_scatter", "float32", 16, -1),
        ("all_reduce", "float32", 4, -1),
    ]
    transfers = {0: [("send", 1)] * 3 + [("recv", 1)], 1: [("recv", 0), ("recv", -1), ("send", 0), ("recv", 0)]}
    for number, rank in ranks.items():
        records = finished(lab, rank)
        assert spelled(records) == collectives + [(name, "float32", 16, peer) for name, peer in transfers[number]]
        assert not (records["flags"] & layout.UNTIMED).any()
    assert [ranks[rank].peers[["sends", "receives"]].tolist() for rank in (0, 1)] == [[(3, 1)], [(1, 3)]]
    same = ["id", "calls", "call_hash", "settled_call", "name"]
    assert ranks[0].communicators[same].tolist() == ranks[1].communicators[same].tolist()


def test_the_collectives_of_ddp_and_fsdp2_are_seen_with_steps_and_collections(lab):
    ranks = run(
        lab,
        """
        import gc
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.device_mesh import DeviceMesh
        replicated = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(10, 10, bias=False))
        mesh = DeviceMesh.from_group(dist.new_group(group_desc="shards"), "cpu")
        for model in (replicated, fully_shard(torch.nn.Linear(20, 20, bias=False), mesh=mesh)):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                model(torch.ones(1, 10 if model is replicated else 20)).sum().backward()
                optimizer.step()
        gc.collect()
        dist.destroy_process_group()
        """,
    )
    for rank in ranks.values():
        calls = spelled(finished(lab, rank))
        assert calls.count(("all_reduce", "float32", 400, -1)) == 3
        assert calls.count(("reduce_scatter", "float32", 1600, -1)) == 3
        assert calls.count(("all_gather", "float32", 1600, -1)) >= 3
        assert rank.communicators["name"].tolist() == [b"default_pg", b"shards"]
        assert rank.header["steps"] == 6
        assert rank.header["collections"] > 0 < rank.header["collection_ns"]


def test_compiled_code_is_counted_and_gets_no_new_graph_break(lab):
    ranks = run(
        lab,
        """
        import torch.distributed._functional_collectives as functional
        def summed(x): return functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1
        whole = torch.compile(summed, backend="aot_eager", fullgraph=True)
        assert [whole(torch.ones(1)).item() for _ in range(3)] == [3, 3, 3]
        def broken(x):
            dist.barrier()
            return x + 1
        torch.compile(broken, backend="eager")(torch.ones(1))
        weight = torch.nn.Parameter(torch.ones(1)); weight.grad = torch.ones(1)
        torch.compile(torch.optim.SGD([weight], lr=1).step, backend="eager")()
        assert weight.item() == 0
        codes = [seen() for seen in torch._dynamo.convert_frame.input_codes.seen]
        traced = [code.co_filename for code in codes if code]
        assert not [name for name in traced if "hook/_" in name], traced
        assert not [reason for reason in torch._dynamo.utils.counters["graph_break"] if "ccld" in reason]
        """,
        size=1,
        fresh=True,  # a fork has imported Dynamo before the hook's kernels are made, and a real job may not have
    )
    assert [call[0] for call in spelled(finished(lab, ranks[0]))] == ["all_reduce"] * 3 + ["barrier"]


def test_a_refused_call_keeps_its_error_and_leaves_the_ranks_lined_up(lab):
    ranks = run(
        lab,
        """
        if rank == 1:
            try:
                dist.all_gather([torch.zeros(1)], torch.zeros(1))
            except (RuntimeError, ValueError) as error:
                assert "allgather" in str(error)
            else:
                sys.exit("no error")
        dist.barrier()
        """,
    )
    positions = [rank.communicators[["calls", "started", "call_hash"]].tolist() for rank in ranks.values()]
    assert positions[0] == positions[1] and positions[0][0][:2] == (1, 1)
    assert [call.function for call in ranks[1].last_calls(1, 1)] == [9]


def test_groups_and_worlds_that_are_made_again_are_new_communicators(lab):
    ranks = run(
        lab,
        f"""
        import weakref
        for _ in range(3):
            group = dist.new_group([0, 1], use_local_synchronization=False)
            dist.barrier(group)
            dist.destroy_process_group(group)
            gone = weakref.ref(group); del group
            assert gone() is None
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
        dist.barrier()
        """,
    )
    ids = [rank.communicators["id"].tolist() for rank in ranks.values()]
    assert ids[0] == ids[1] and len(set(ids[0])) == 5


def test_another_backend_has_its_calls_recorded_without_timing(lab):
    ranks = run(
        lab,
        """
        dist.Backend.register_backend("other", lambda *given: dist.ProcessGroupGloo(*given), devices=["cpu"])
        x = torch.ones(1)
        dist.all_reduce(x, group=dist.new_group(backend="other"))
        assert x.item() == 2
        """,
    )
    (record,) = finished(lab, ranks[0])
    assert record["flags"] == layout.UNOBSERVABLE
    assert ranks[0].header["calling"] == 0


def test_spawned_workers_need_no_rank_variable_and_their_parent_makes_no_ring(lab):
    script = lab.script(f"""
        import torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", init_method="tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            dist.barrier()
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)
    lab.probed([sys.executable, script]).finish()
    ranks = lab.read_rings()
    assert len(list(lab.rings.iterdir())) == 2 and sorted(ranks) == [0, 1]
    assert ranks[0].identity.job == ranks[1].identity.job
    assert ranks[0].identity.name == script.name
