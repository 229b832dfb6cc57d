"""The profiler plugin, driven by NVIDIA's stock libnccl."""

import re
import subprocess
from unittest.mock import ANY

import pytest

from ccld_analyzer.state.operations import dtype_name
from ccld_proto import codes
from nccl_versions import newest_interface, timed_by
from support import nccl_rig
from support.lab import free_port, verdict, wait_for
from support.native import SOURCES
from support.records import finished, spelled

EVERY_OPERATION = """
assert comm.all_reduce([1.0] * 300_000)[0] == 2
comm.all_gather([1.0] * 8)
comm.reduce_scatter([1.0] * 8)
comm.broadcast([1.0] * 8, 1)
comm.send([1.0] * 8, 1) if rank == 0 else comm.recv(8, 0)
half = comm.split(0, -rank)
half.all_reduce([1.0])
half.destroy()
comm.destroy()
"""


def plugin_with_only(version, folder):
    """NCCL takes the newest interface that it finds, so the others are hidden."""
    (folder / "exports").write_text(f"{{ global: ncclProfiler_v{version}; local: *; }};")
    link = ["-shared", f"-Wl,--version-script={folder / 'exports'},-z,nodelete", "-o", folder / "plugin.so"]
    subprocess.run(["cc", "-D_GNU_SOURCE", "-O2", "-fPIC", *SOURCES.glob("*.c"), *link], check=True)
    return folder / "plugin.so"


@pytest.mark.parametrize("version", [4, 5, 6, 7])
def test_each_interface_records_operations_as_submitted_started_and_completed(lab, rig, version):
    if version > newest_interface():
        pytest.skip("this NCCL is older than that interface")
    # With AllGatherV, a broadcast is a call and no more.
    variables = {"CCLD_DETAIL": "links", "NCCL_ALLGATHERV_ENABLE": 0, "NCCL_DEBUG": "INFO"}
    if version < newest_interface():
        variables["NCCL_PROFILER_PLUGIN"] = plugin_with_only(version, lab.folder)
    for process in lab.nccl_job(rig, 2, EVERY_OPERATION, **variables):
        said = "loaded ccld" if nccl_rig.version() < (2, 28) else f"Loaded ccld (v{version})"
        assert said in process.finish().out
    ranks = lab.read_rings()
    for number, rank in ranks.items():
        records = finished(lab, rank)
        assert spelled(records) == [
            ("all_reduce", "float32", 1_200_000, -1),
            ("all_gather", "int8", 64, -1),
            ("reduce_scatter", "float32", 32, -1),
            ("broadcast", "int8", 32, 1),
            ("recv" if number else "send", "float32", 32, 1 - number),
            ("all_reduce", "float32", 4, -1),
        ]
        assert records["sequence"].tolist() == [1, 2, 3, 4, 1, 1]
        timed = version > 4
        assert set(records["flags"]) == {0 if timed else codes.UNOBSERVABLE}
        assert set(records["start_ns"] < records["end_ns"]) == {timed}
        world, half = rank.communicators
        assert world[["calls", "submitted", "started"]].tolist() == (4,) * 3
        assert world[["settled_call", "completed"]].tolist() == (4 * timed,) * 2
        assert (world["rank"], half["rank"], rank.header["calling"]) == (number, 1 - number, 0)
        # NCCL launches a gather or a broadcast as bytes. From v5 on, the call still has the caller's own type.
        assert dtype_name(rank.last_calls(1, 2)[-1].dtype) == ("int8" if version == 4 else "float32")
    same = ["id", "call_hash"]
    assert ranks[0].communicators[same].tolist() == ranks[1].communicators[same].tolist()

    def traffic(rank, receiving):
        links = rank.ring.links()
        links = links[links["route"] >> 31 == receiving]
        assert (links["expected"] == links["moved"]).all() and (links["moved"] == links["done"]).all()
        assert receiving or (links["wire_ns"] > 0).all()
        return int(links["moved"].sum()), int(links["bytes"].sum())

    assert traffic(ranks[0], 0) == traffic(ranks[1], 1)
    assert traffic(ranks[1], 0) == traffic(ranks[0], 1)
    assert traffic(ranks[0], 0)[1] > 1_200_000


def test_the_plugin_and_the_hook_share_one_ring_with_torchs_rank_and_group_name(lab, rig):
    body = f"""
        import torch.distributed as dist
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:{free_port()}", rank=1 - rank, world_size=2)
        hook, group = sys.modules["_ccld_hook._library"], b"tensor"
        assert hook.plugin_loaded()
        hook.calling(group)  # as the hook does around a call to PyTorch's NCCL backend, which a CPU build lacks
        comm.all_reduce([1.0])
        hook.calling(None)
        dist.barrier()
        comm.destroy()
    """
    job = [process.finish() for process in lab.nccl_job(rig, 2, body)]
    assert len(list(lab.rings.iterdir())) == 2
    for number, rank in lab.read_rings().items():
        assert rank.pid == job[1 - number].pid
        assert rank.communicators[["name", "rank", "calls"]].tolist() == [
            (b"tensor", 1 - number, 1),
            (b"default_pg", number, 1),
        ]


def test_a_rank_that_is_always_late_is_named_and_then_one_that_skips_an_all_reduce(lab, rig):
    analyzer = lab.analyzer()
    state = lab.folder / "gpus"
    state.write_text("")
    lab.agent(analyzer, LD_LIBRARY_PATH=rig.library_dir, NVML_STANDIN_STATE=state)
    body = """
        skip = 0
        while not skip:
            comm.occupy_stream(0.12 if rank == 3 else 0.05)
            skip = comm.all_reduce([float(os.path.exists("skip"))] * 1024)[0]
        if rank != 1:
            comm.all_reduce([1.0])
        time.sleep(600)
    """
    job = lab.nccl_job(rig, 4, body, **timed_by())
    state.write_text("".join(f"GPU-{n} 00000000:3{n}:00.0 {process.pid}\n" for n, process in enumerate(job)))
    (slow,) = analyzer.until_diagnosed()
    assert verdict(slow) == ("computation_slow/straggler", [3], [])
    assert 0.3 < slow["slowdown"] < 0.7

    (lab.folder / "skip").touch()
    wait_for(lambda: len(analyzer.diagnoses()) > 1, lab.logs)
    hang, _ = analyzer.diagnoses()
    assert verdict(hang) == ("not_entered/stalled", [1], []) and hang["waiting"] == [0, 2, 3]
    assert hang["culprits"][0] == {
        **{"rank": 1, "host": "node-a", "pid": job[1].pid, "gpu": "GPU-1", "gpu_index": 1, "pci": "0000:31:00.0"},
        **{"nic": None, "stack": ANY},
    }


FAULTS = {
    "skips one and goes on": (
        "for step in range(5):\n    if (rank, step) != (0, 2): comm.all_reduce([1.0])\ncomm.destroy()",
        {},
        ("not_entered/stalled", [0], []),
    ),
    "never sends, at the head of a chain": (
        "for turn in range(2):\n    if rank: comm.recv(1, rank - 1)\n"
        "    if rank < 2 and (rank, turn) != (0, 1): comm.send([1.0], rank + 1)",
        {},
        ("not_entered/stalled", [0], []),
    ),
    "skips one after an all-to-all has made completions false": (
        "comm.all_to_all([1.0] * 3)\nif rank != 2: comm.all_reduce([1.0])",
        {"NCCL_MAX_NCHANNELS": 1},
        ("not_entered/unknown", [], [2]) if newest_interface() < 7 else ("not_entered/stalled", [2], []),
    ),
    "skips one after an all-to-all has left some channels in step": (
        "for step in range(3):\n    comm.all_to_all([1.0] * 3)\n    comm.all_reduce([1.0] * 300_000)\n"
        "if rank != 2: comm.all_reduce([1.0] * 300_000)",
        {"NCCL_MIN_NCHANNELS": 4},
        ("not_entered/stalled", [2], []),
    ),
    "skips a broadcast, which from NCCL 2.29 has no kernel event": (
        "comm.all_reduce([1.0])\nif rank != 2: comm.broadcast([1.0], 2)",
        {},
        ("not_entered/stalled", [2], []),
    ),
    "skips an all-to-all, and was last seen to finish an operation elsewhere": (
        "other = comm.split(0, rank)\ncomm.all_to_all([1.0] * 3)\nother.all_reduce([1.0])\n"
        "if rank != 2: comm.all_to_all([1.0] * 3)",
        {},
        ("not_entered/stalled", [2], []),
    ),
    "skips a broadcast that NCCL does not report, with no kernel events": (
        "comm.all_reduce([1.0])\nif rank != 2: comm.broadcast([1.0], 2)",
        {"CCLD_DETAIL": "calls"},
        ("not_entered/unknown", [], [2]),  # it might as well be waiting for the first to finish
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_rank_is_named_that(lab, cluster, rig, fault):
    body, variables, expected = FAULTS[fault]
    job = cluster.admit()
    lab.nccl_job(rig, 3, body + "\ntime.sleep(600)", **job, **(timed_by() | variables))
    diagnoses = cluster.analyzer.until_diagnosed(f"job={job['CCLD_JOB']}")
    assert [verdict(diagnosis) for diagnosis in diagnoses] == [expected]


def test_a_capped_link_is_found_under_nccl_on_sockets(lab, rig, hosts):
    analyzer = lab.analyzer()
    lab.agent(analyzer)
    for inbound in (False, True):
        hosts.cap(1, 40, inbound=inbound)
    body = """
        while True:
            comm.occupy_stream(0.05)
            comm.all_reduce([1.0] * 250_000)
    """
    lab.nccl_job(rig, 3, body, network=hosts, **timed_by())
    (slow,) = analyzer.until_diagnosed()
    assert verdict(slow) == ("communication_slow/link", [1], []), slow
    assert 20 < float(re.search(r"carries (\d+) Mbit/s", slow["summary"])[1]) < 60, slow
