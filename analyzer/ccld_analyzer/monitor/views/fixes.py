"""The fixes that a time report suggests. A fix names a rank only if a diagnosis does."""

from collections.abc import Iterator

import numpy as np

from ...diagnosis.slow.launch_overhead import HOW_TO_FUSE, Fusion
from ...diagnosis.slow.measures.time_split import Split
from ...diagnosis.units import amount
from ...schema.report import Diagnosis
from ...schema.time_report import Fix
from ...schema.verdicts import Remedy, Severity, Verdict
from .waiting import Waiting, computing

# Less than this share of step time is within measurement noise.
_MIN_GAIN = 0.02
# Ranks that differ by less than this are a fleet's natural spread, unless the diagnosis knows of a cause in the code.
_MIN_GAIN_OF_RANKS = 0.1
# A fault's cost is an estimate, so a little waiting beyond it does not show uneven work.
_MIN_GAIN_BESIDE_FAULT = 0.05
# These remove a fault, and so gain about what it costs. The others rearrange the job's own work. That has a cost of its
# own, or is only partly possible, and ccld can see neither, so their gains are upper bounds.
_REMOVE_A_FAULT = {"replace_straggler", "mend_link", "add_cores"}
_HOSTS_NAMED = 3
_BALANCE_STEPS = "Balance each step's work, for example with Data-Centric Parallel"
_BALANCE = (
    "Give all ranks equal work in each step. If sequence lengths differ, pack or bucket samples by length, or let "
    "ccld's Data-Centric Parallel trainer (ccld_dcp) choose each batch's parallelism. The figure is all of the waiting "
    "that uneven work causes. Expect less: balancing adds work of its own, above all to short steps."
)


def rank_fixes(
    split: Split | None, fusion: Fusion | None, diagnoses: list[Diagnosis], waiting: Waiting, *, planned: bool
) -> list[Fix]:
    """Return fixes, best first. `planned` means a trainer balances the work already."""
    current = [one for one in diagnoses if one.slowdown and one.resolution != "recovered"]
    fixes = [fix for one in current for fix in _of_diagnosis(one, split)]
    if split:
        fixes += _of_split(split, fusion, fixes, {one.verdict: one for one in current}, waiting, planned=planned)
    worthwhile = (
        fix.model_copy(update={"gain": round(fix.gain, 3), "upper_bound": fix.fix not in _REMOVE_A_FAULT})
        for fix in fixes
        if fix.gain >= _MIN_GAIN
    )
    return sorted(worthwhile, key=lambda fix: (not fix.proven, -fix.gain))


def _of_diagnosis(diagnosis: Diagnosis, split: Split | None) -> Iterator[Fix]:
    ranks = [named.rank for named in diagnosis.culprits if named.rank is not None]
    action = diagnosis.action
    if diagnosis.verdict is Verdict.MIXED_STRAGGLER:
        # The culprits of both faults are in one list, and only the text says which rank has which fault.
        ranks, action = [], f"{diagnosis.summary} {action}"

    def fix(name: str, gain: float, text: str) -> Fix:
        return Fix(fix=name, gain=gain, proven=True, ranks=ranks, diagnosis=diagnosis.id, summary=text, action=action)

    whole, who = diagnosis.slowdown or 0, _whom(diagnosis)
    if diagnosis.verdict is Verdict.MIXED_STRAGGLER:
        late = min(_steady_excess(split), whole) if split else whole / 2
        yield fix("replace_straggler", late, "Replace or speed up the straggler")
        yield fix("mend_link", whole - late, "Repair the slow link")
    elif diagnosis.verdict in (Verdict.STRAGGLER, Verdict.THROTTLED) and diagnosis.severity != Severity.INFO:
        # When transfers overlap computation, a diagnosis gives only the proven cost. The breakdown may show more.
        seen = _excess_of(ranks, split) if split and split.sees_overlap and not split.staged_s else 0
        yield fix("replace_straggler", max(whole, seen), f"Replace or speed up the straggler ({who})")
    elif diagnosis.verdict in (Verdict.SLOW_LINK, Verdict.SLOW_TRANSFERS):
        yield fix("mend_link", whole, f"Repair the slow link ({who})")
    elif diagnosis.verdict is Verdict.CPU_CONTENTION:
        yield fix("add_cores", whole, f"Give the ranks more cores ({who})")
    elif diagnosis.verdict is Verdict.GC:
        yield fix("schedule_gc", whole, "Collect garbage on all ranks at once")
    elif diagnosis.verdict is Verdict.WORKLOAD_IMBALANCE and diagnosis.suspects:
        if diagnosis.remedy == Remedy.FIX_CODE or whole >= _MIN_GAIN_OF_RANKS:
            yield fix("balance_work", whole, f"Even out the work between ranks ({who})")
    elif _has_uneven_steps(diagnosis) and not (split and split.sees_overlap):
        yield fix("balance_work", whole, _BALANCE_STEPS)


def _has_uneven_steps(diagnosis: Diagnosis) -> bool:
    imbalance = diagnosis.verdict is Verdict.WORKLOAD_IMBALANCE
    return imbalance and not diagnosis.suspects and diagnosis.remedy == Remedy.FIX_CODE


def _of_split(
    split: Split,
    fusion: Fusion | None,
    diagnosed: list[Fix],
    by_verdict: dict[Verdict | None, Diagnosis],
    waiting: Waiting,
    *,
    planned: bool,
) -> Iterator[Fix]:
    """Yield fixes for the lost time that the `diagnosed` fixes do not explain."""

    def fix(name: str, gain: float, summary: str, action: str, verdict: Verdict | None = None) -> Fix:
        diagnosis = by_verdict[verdict].id if verdict and verdict in by_verdict else None
        return Fix(fix=name, gain=gain, proven=split.sees_overlap, diagnosis=diagnosis, summary=summary, action=action)

    clock_s, ranks = split.clock_s, np.count_nonzero(split.ranks.clock_s)
    # A culprit does not wait for itself.
    late = sum(one.gain * (1 - len(one.ranks) / ranks) for one in diagnosed if one.fix != "mend_link")
    slow_links = sum(one.gain for one in diagnosed if one.fix == "mend_link")
    # A slow link's cost is transfer to its own communicator's ranks, and waiting to the rest.
    unexplained = (split.waiting_s - split.staged_s - waiting.paused_s) / clock_s - late - slow_links
    if not (planned or any(one.fix == "balance_work" for one in diagnosed)):
        imbalance = by_verdict.get(Verdict.WORKLOAD_IMBALANCE)
        if imbalance and _has_uneven_steps(imbalance):
            gain = (imbalance.slowdown or 0) if waiting.paused_s else unexplained
            yield fix("balance_work", gain, _BALANCE_STEPS, _BALANCE, Verdict.WORKLOAD_IMBALANCE)
        elif waiting.uneven and not imbalance and unexplained >= _MIN_GAIN_BESIDE_FAULT * bool(diagnosed):
            yield fix("balance_work", unexplained, _BALANCE_STEPS, _BALANCE)
    if fusion and fusion.operations >= 1:
        summary = f"Fuse {amount(fusion.operations)} small collectives per {fusion.unit}, most in {fusion.communicator}"
        yield fix("fuse_collectives", fusion.gain, summary, HOW_TO_FUSE, Verdict.LAUNCH_OVERHEAD)
    transfer = min(split.transfer_s - split.undivided_s, split.computation_s - split.hidden_s) / clock_s
    action = "Start each transfer as soon as its data is ready: smaller buckets in DDP, prefetching, or async_op=True."
    yield fix("overlap_transfers", transfer - slow_links, "Overlap transfers with computation", action)


def _steady_excess(split: Split) -> float:
    """Return how much more of its time the busiest rank spends computing than the median rank."""
    shares = np.sort(computing(split.ranks))
    return float(shares[-1] - shares[(len(shares) - 1) // 2])


def _excess_of(ranks: list[int], split: Split) -> float:
    """Return how much more of its time the busiest of `ranks` spends computing than the busiest other rank."""
    shares, named = computing(split.ranks), np.isin(split.numbers[split.ranks.clock_s > 0], ranks)
    return float(shares[named].max(initial=0) - shares[~named].max()) if not named.all() else 0


def _whom(diagnosis: Diagnosis) -> str:
    if not (named := diagnosis.culprits or diagnosis.suspects):
        return f"in {diagnosis.communicator or 'the job'}; no rank is named"
    hosts = sorted({rank.host for rank in named if rank.host})
    where = f" on {', '.join(hosts) if len(hosts) <= _HOSTS_NAMED else f'{len(hosts)} hosts'}" if hosts else ""
    ranks = f"rank {named[0].rank}" if len(named) == 1 else f"{len(named)} ranks"
    return f"{'' if diagnosis.culprits else 'suspected: '}{ranks}{where}"
