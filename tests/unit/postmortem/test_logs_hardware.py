"""Xids and lost data in logs."""

from datetime import timedelta

import pytest

from support.postmortem.log_lines import NOON, Torch, started, warning, xid
from support.postmortem.log_verdicts import BUT_5, NOW, stall, verdict

KERNELS = {
    "syslog": {"messages": xid(79, "2b")},
    "journal": {
        "j": ["2026-03-09T11:50:00+0000 node-b.cluster kernel: NVRM: GPU 0000:2b:00.0: GPU has fallen off the bus."]
    },
    "dmesg": {"dmesg-node-b.txt": ["[ 1843.308145] NVRM: Xid (PCI:0000:2b:00): 79, GPU has fallen off the bus."]},
    "pdsh": {"all": ["node-b: [Mon Mar  9 11:50:00 2026] NVRM: Xid (PCI:0000:2B:00): 48, pid=4005, name=python"]},
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_failed_gpu(kernel, tmp_path):
    found = verdict(tmp_path, started(8) + NOW.timeouts(BUT_5), **KERNELS[kernel])
    assert (found.kinds, found.culprits, found.remedies) == (["hardware_fault/gpu"], [5], ["drain_host"])


INNOCENT = {
    "the application's": xid(13) + xid(31) + xid(43) + xid(45),
    "last week's": xid(48, at=NOON - timedelta(days=7)),
    "the next job's": xid(79, at=NOON + timedelta(days=1)),
    "another host's": xid(79, host="node-z"),
    "undated": ["node-b: [ 1843.308145] NVRM: Xid (PCI:0000:3b:00): 94, pid=77, Contained: SM"],
    "a switch's": ["node-b: nvidia-nvswitch1: SXid (PCI:0000:3b:00.0): 12028, Non-fatal, Link 32 egress"],
}


@pytest.mark.parametrize("kernel", INNOCENT)
def test_xids_that_convict_nobody(kernel, tmp_path):
    found = verdict(tmp_path, started(8) + stall(), dmesg=INNOCENT[kernel])
    assert found.culprits == [5]
    assert "drain_host" not in found.remedies


def test_with_no_time_of_failure_an_xid_before_a_reboot_is_old(tmp_path):
    rebooted = [*xid(79), "Mar 09 11:55:00 node-b kernel: NVRM: loading NVIDIA UNIX x86_64 Kernel Module"]
    found = verdict(tmp_path, started(8) + Torch("2.3").timeouts(BUT_5), messages=rebooted + xid(48, "4b"))
    assert (found.culprits, found.suspects) == ([], [5])


COMPLETIONS = [
    "NET/IB : Got completion from peer {}<40000> with error 12, opcode 0, len 0, vendor err 129",
    "NET/IBP:Got completion from peer {}<40000> with status=12 opcode=0 len=0 vendor err 129 (Recv) hca mlx5_2",
    "NET/IB: Got completion from peer {}<40000> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) hca mlx5_2",
]


@pytest.mark.parametrize("completion", COMPLETIONS)
def test_lost_data_points_to_the_host_that_the_links_share(completion, tmp_path):
    lost = warning(0, completion.format("10.0.0.2")) + warning(8, completion.format("10.0.0.2"))
    lost += warning(5, completion.format("10.0.0.1")) + warning(5, "NET/IB : mlx5_2:1 Got async event : port error")
    found = verdict(tmp_path, started(12) + lost + NOW.timeouts(range(12)))
    assert found.kinds == ["hardware_fault/link"]
    assert 5 in found.culprits + found.suspects
    assert set(found.culprits) <= {4, 5, 6, 7}


UNDATED_XID = ["node-b: [ 1843.308145] NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."]


@pytest.mark.parametrize(
    ("lines", "kernel", "why"),
    [
        (started(8) + stall(), xid(119, at=NOON + timedelta(minutes=12)), "after the job had failed"),
        (started(8) + stall(), UNDATED_XID, "point to another rank"),
        (started(8) + stall(), xid(79, "9b"), "No rank of the job used that GPU"),
        (stall(), xid(79, host="node-z"), "No file shows that the job ran on that host"),
    ],
    ids=["late", "undated", "unused", "untied"],
)
def test_an_xid_that_does_not_explain_the_hang_leaves_it_to_the_culprit(lines, kernel, why, tmp_path):
    found = verdict(tmp_path, lines, messages=kernel)
    assert (found.kinds[0], found.culprits) == ("not_entered/stalled", [5])
    assert "drain_host" not in found.remedies and why in found.text


@pytest.mark.parametrize("kernel", [UNDATED_XID, xid(119, at=NOON + timedelta(minutes=12))], ids=["undated", "late"])
def test_such_an_xid_convicts_the_rank_that_the_others_waited_for(kernel, tmp_path):
    found = verdict(tmp_path, started(8) + stall(late=6), messages=kernel)
    assert (found.culprits, found.remedies) == ([6], ["drain_host"])


def test_an_xid_beside_a_job_that_shows_no_failure_gives_a_suspect(tmp_path):
    found = verdict(tmp_path, started(8), messages=xid(79))
    assert (found.status, found.culprits, found.suspects) == (3, [], [6])


def recovery(action, bus="2b", before=0):
    words = ["None", "GPU Reset Required", "Node Reboot Required", "Drain P2P", "Drain and Reset"]
    (line,) = xid(154, bus)
    return [f"{line}, GPU recovery action changed from {before:#x} ({words[before]}) to {action:#x} ({words[action]})"]


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (xid(46, "2b"), "(Xid 46, it has stopped processing)"),
        (recovery(1), "(the driver asks for a reset of the GPU)"),
        (recovery(3) + recovery(1, before=3) + recovery(0, before=1), "(the driver asks for a reset of the GPU)"),
        (xid(79, "2b") + recovery(2) + recovery(2, "3b"), "the driver asks for a reboot of the node"),
        (recovery(1, "3b") + xid(79, "2b"), "(Xid 79"),
    ],
    ids=["stopped", "reset", "drained and then reset", "reboot", "a neighbour's reset"],
)
def test_a_gpu_that_needs_a_reset(kernel, words, tmp_path):
    found = verdict(tmp_path, started(8) + NOW.timeouts(BUT_5), messages=kernel)
    assert (found.kinds, found.culprits, found.remedies) == (["hardware_fault/gpu"], [5], ["drain_host"])
    assert words in found.text


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (recovery(0, before=1), "asking for no recovery"),
        (recovery(2), "asking for a reboot of the node"),
        (recovery(3), "asking for an end to its peer-to-peer traffic"),
        (recovery(4), "asking for a reset once its work is done"),
        (xid(154, "2b"), "Xid 154 on node-b"),
        (["node-b: [ 1843.308145] " + recovery(1)[0].partition("kernel: ")[2]], "a reset of the GPU, with no date"),
    ],
    ids=["none", "reboot", "drain", "later", "cut short", "undated"],
)
def test_other_recovery_actions_are_notes(kernel, words, tmp_path):
    found = verdict(tmp_path, started(8) + stall(), messages=kernel)
    assert (found.kinds, found.culprits) == (["not_entered/stalled"], [5])
    assert words in found.text


def test_a_reset_on_a_host_that_is_not_tied_to_the_job_is_a_second_diagnosis(tmp_path):
    found = verdict(tmp_path, stall(), messages=recovery(4, "3b") + recovery(1))
    assert (found.kinds, found.culprits) == (["not_entered/stalled", "undetermined/insufficient_evidence"], [5])
    assert "had Xid 154 (the driver asks for a reset of the GPU)" in found.text
