"""The PyTorch hook, on real gloo processes."""

import sys

import pytest

from ccld_analyzer.state.members import Condition
from ccld_proto import codes
from support.lab import GLOO, free_port, verdict, wait_for
from support.records import finished, spelled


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
        assert not (records["flags"] & codes.UNTIMED).any()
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
    assert record["flags"] == codes.UNOBSERVABLE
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


# gloo under a name of NCCL's. Its blocking calls wait in the script, as NCCL's do on the stream, but for this barrier.
AS_NCCL = """
import datetime
dist.Backend.register_backend("nccl-stand-in", lambda *given: dist.ProcessGroupGloo(*given), devices=["cpu"])
def new_group(name="gpus"): return dist.new_group(backend="nccl-stand-in", group_desc=name)
def block_inside(group): group.monitored_barrier(timeout=datetime.timedelta(hours=1))
def until(name):
    while not os.path.exists(name): time.sleep(0.01)
x = torch.ones(4)
"""
THEIRS = {"NCCL_PROFILER_PLUGIN": "libinspector.so"}


def on_nccl(lab, size, body, **variables):
    return lab.ranks(size, lab.script(GLOO, AS_NCCL, body), **variables)


def named(rank, name=b"gpus"):
    return rank.communicators[rank.communicators["name"] == name]


def test_without_the_plugin_a_call_counts_from_its_start_once_and_is_never_complete(lab):
    body = """
        group = new_group()
        if rank:
            for refused in (lambda: dist.all_gather([x], x, group), lambda: dist.send(x.expand(2, 4), 0, group)):
                try: refused()
                except (RuntimeError, ValueError): pass
                else: sys.exit("no error")
        dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        dist.send(x, 0, group) if rank else dist.recv(x, 1, group)
        torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
        if rank: until("seen")
        block_inside(group)
    """
    job = on_nccl(lab, 2, body, CCLD_RUN="test", **THEIRS)

    def blocked():
        rank = lab.rings.exists() and lab.read_rings().get(0)
        return rank and named(rank)[["calls", "submitted"]].tolist() == [(2, 1)] and rank.header["calling"]

    wait_for(blocked, lab.logs)
    (lab.folder / "seen").touch()
    assert sorted(len(process.finish().said) for process in job) == [0, 1]  # the ranks race to give the one warning
    ranks = lab.read_rings()
    for number, rank in ranks.items():
        records = finished(lab, rank)
        assert [call[0] for call in spelled(records)] == ["all_reduce", ("recv", "send")[number], "barrier"]
        assert (records["flags"] & codes.UNOBSERVABLE).all()
        assert (records["flags"] & codes.CAPTURED).tolist() == [0, 0, codes.CAPTURED]
        assert named(rank)[["calls", "completed", "settled_call"]].tolist() == [(2, 0, 0)]
        assert named(rank)["flags"] & Condition.CAPTURED
        assert rank.peers[["sends", "receives"]].tolist() == [(number, 1 - number)]
        assert rank.header["operations"] == 3
    assert named(ranks[0])[["id", "call_hash"]].tolist() == named(ranks[1])[["id", "call_hash"]].tolist()


def test_each_backend_of_a_group_is_a_communicator_and_a_barrier_counts_for_the_one_that_runs_it(lab):
    body = """
        for devices in ("cpu:gloo,cuda:nccl-stand-in", "cuda:gloo,cpu:nccl-stand-in"):
            dist.barrier(dist.new_group(backend=devices, group_desc="gpus"))
    """
    on_nccl(lab, 1, body, CCLD_RUN="test", **THEIRS)[0].finish()
    communicators = named(lab.read_rings()[0])
    assert communicators[["calls", "completed"]].tolist() == [(1, 1), (0, 0), (0, 0), (1, 0)]
    assert len(set(communicators["id"])) == 4


def test_a_capture_marks_the_groups_communicators_or_else_the_unnamed_ones(lab):
    body = """
        import ctypes
        from support.scripts import fed_rank
        fed_rank._plugin.init(ctypes.byref(ctypes.c_void_p()), 2, ctypes.byref(ctypes.c_int()), b"gpus", 1, 1, 0, None)
        torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
        dist.barrier(new_group("gpus" if rank else "unnamed"))
    """
    for process in on_nccl(lab, 2, body, CCLD_RUN="test"):
        process.finish()
    marked = {
        number: rank.communicators["name"][rank.communicators["flags"] & Condition.CAPTURED != 0].tolist()
        for number, rank in lab.read_rings().items()
    }
    assert marked == {0: [b"world", b"gpus"], 1: [b"gpus"]}


def test_a_batch_needs_the_whole_group_and_is_a_call_until_it_ends(lab):
    body = """
        group, hook, seen = new_group(), sys.modules["_ccld_hook._library"], []
        hook.joining_with = hook.calling = seen.append
        with dist._coalescing_manager(group):
            work = dist.isend(x, 1, group) if rank == 0 else dist.irecv(x, 0, group) if rank == 1 else None
        if work:
            work.wait()
            dist.send(x, 1, group) if rank == 0 else dist.recv(x, 0, group)
            assert seen == [b"gpus", b"0:1:3", None, b"", b"gpus", b"0:1:2", None, b""], seen
        try: group._end_coalescing(x.device)
        except RuntimeError: assert seen[-2:] == [b"gpus", None]  # gloo has no batches
        dist.barrier()
    """
    for process in on_nccl(lab, 3, body, CCLD_RUN="test", **THEIRS):
        process.finish()


def test_uneven_lists_and_empty_placeholders_are_no_mismatch(lab):
    body = """
        group, library = new_group(), torch.library.Library("c10d", "IMPL")
        work = dist.barrier(async_op=True); work.wait()
        for name in ("allgather_", "reduce_scatter_", "alltoall_"):  # gloo would refuse these calls
            library.impl(name, lambda outputs, *_: (outputs, work.boxed()), "CPU")
        parts = [torch.empty(0) if rank else x[:0].long(), x.long()]
        dist.all_gather([x[:1], x], x if rank else x[:1], group)
        dist.reduce_scatter(x if rank else x[:1], [x[:1], x], group=group)
        torch.ops.c10d.alltoall_(parts, parts, group.boxed())
    """
    for process in on_nccl(lab, 2, body, CCLD_RUN="test", **THEIRS):
        process.finish()
    first, second = (named(rank)[["calls", "call_hash"]].tolist() for rank in lab.read_rings().values())
    assert first == second and first[0][0] == 3


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("torch.cuda.nccl.version = lambda: (2, 26, 2)", "NCCL is 2.26.2"),
        ("os.environ['NCCL_PROFILER_PLUGIN'] = 'libinspector.so'; del os.environ['CCLD_RUN']", "is libinspector.so"),
        ("del os.environ['NCCL_PROFILER_PLUGIN']", "is not set"),
        ("", "did not load"),
    ],
    ids=["old", "theirs", "unset", "failed"],
)
def test_one_warning_says_why_the_plugin_is_absent(lab, setting, cause):
    body = f"""
        {setting}
        group, unused = new_group(), new_group("unused")
        for _ in range(3): dist.barrier(group)
    """
    (warning,) = on_nccl(lab, 1, body, CCLD_RUN="test")[0].finish().said
    assert cause in warning and "only be a suspect" in warning
    assert lab.read_rings()[0].communicators["calls"].tolist() == [0, 3, 0]


@pytest.mark.parametrize("expected", [True, False])
@pytest.mark.parametrize("moment", ["during", "after"])
def test_a_plugin_that_loads_late_takes_over_and_hears_of_captures(lab, moment, expected):
    body = f"""
        import threading
        if not {expected}: torch.cuda.nccl.version = lambda: (2, 26, 2)  # and a newer one is preloaded
        group = new_group()
        hook = sys.modules["_ccld_hook._library"]
        def plugin_records():
            from support.scripts import fed_rank
            hook.calling(b"gpus"); fed_rank.submit(); hook.calling(None)
            open("loaded", "w").close()
        if {moment == "during"}:
            threading.Thread(target=lambda: rank or (until("blocked"), plugin_records())).start()
            if rank: until("loaded"); plugin_records()
        block_inside(group)
        if {moment == "after"}: plugin_records()
        torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
        dist.barrier(group)
    """
    job = on_nccl(lab, 2, body, CCLD_RUN="test")
    if moment == "during":
        wait_for(lambda: lab.rings.exists() and (rank := lab.read_rings().get(0)) and rank.header["calling"], lab.logs)
        (lab.folder / "blocked").touch()
    said = [line for process in job for line in process.finish().said]
    assert not said or (moment, expected) == ("after", False)
    for rank in lab.read_rings().values():
        assert rank.header["operations"] == 1
        assert moment == "after" or not len(finished(lab, rank))
        (plugins,) = named(rank)[named(rank)["flags"] & Condition.CLOSED == 0]
        assert plugins["clock"] and plugins["flags"] & Condition.CAPTURED
        assert not rank.communicators["flags"][0]  # gloo's


def test_without_the_plugin_a_mismatch_is_convicted_a_missing_rank_suspected_and_health_left_alone(lab, cluster):
    def watched(fault):
        body = f"""
            group = new_group()
            for _ in range(20):
                dist.all_reduce(x, group=group)
                dist.all_to_all_single(torch.ones(6), torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3, group)
            {fault}
            time.sleep(600)
        """
        variables = cluster.admit()
        on_nccl(lab, 3, body, **variables, **THEIRS)
        return f"job={variables['CCLD_JOB']}"

    healthy, mismatch = watched(""), "dist.broadcast(x, 0, group) if rank == 1 else block_inside(group)"
    expected = {
        watched(mismatch): ("inconsistent/op_mismatch", [1], []),
        watched("if rank != 1: block_inside(group)"): ("not_entered/unknown", [], [1]),
        watched("if rank != 2: dist.all_reduce(x, group=group)"): ("not_entered/unknown", [], [2]),
    }
    for query, right in expected.items():
        assert [verdict(one) for one in cluster.analyzer.until_diagnosed(query)] == [right]
    assert [job["operations"] for job in cluster.analyzer.jobs(healthy)] == [3 * 40]
    assert not cluster.analyzer.diagnoses(healthy)
