"""Flight Recorder dumps of made-up jobs on NCCL, laid out as PyTorch 2.9's are."""

import json
import pickle
from collections import Counter, defaultdict

from ccld_analyzer.postmortem.diagnose import diagnose
from support import pins

BEGAN_NS = 1_773_057_000 * 10**9  # ten minutes before noon on 9 March 2026, UTC
WORLD = "0"


def pinned_report(paths):
    report = diagnose(paths)
    pins.note(report.diagnoses)
    return report


def verdicts(*paths):
    return summed_up(pinned_report([str(path) for path in paths]).diagnoses)


def summed_up(diagnoses):
    return [
        (f"{one.kind}/{one.cause}", *([named.rank for named in side] for side in (one.culprits, one.suspects)))
        for one in diagnoses
    ]


class Recorders:
    """One for each rank. A rank's GPU finishes what the rank calls, unless the call is `stuck`."""

    def __init__(self, size, *, timed=False, began_ns=BEGAN_NS):
        self.everyone, self._timed, self._began_ns = range(size), timed, began_ns
        self._groups = {WORLD: ("default_pg", list(self.everyone))}
        self._entries, self._statuses = defaultdict(list), defaultdict(dict)
        self._collectives, self._transfers = Counter(), Counter()

    def group(self, ranks, description="undefined"):
        self._groups[name := str(len(self._groups))] = description, list(ranks)
        return name

    def call(self, ranks=None, function="all_reduce", group=WORLD, *, size=1024, dtype="Float", **how):
        for rank in self._groups[group][1] if ranks is None else ranks:
            self._collectives[rank, group] += 1
            self._record(rank, group, function, [[size]], [dtype], **how)

    def exchange(self, rank, group=WORLD, *, to=(), sources=(), batched=False, old=False, **how):
        """Before 2.6, which is `old`, a batch of transfers used up a collective's number."""
        local = self._groups[group][1].index
        names = [f"send {local(rank)}->{local(peer)}" for peer in to]
        names += [f"recv {local(rank)}<-{local(peer)}" for peer in sources]
        for place, name in enumerate(names):
            first = not (batched and place)
            (self._collectives if old else self._transfers)[rank, group] += first
            self._record(rank, group, name, [[64]], ["Half"], p2p=True, **({"part": True} if batched else how))
        if batched:
            self._record(rank, group, "coalesced", [], [], p2p=not old, **how)

    def coalesce(self, ranks, parts, **how):
        for rank in ranks:
            self._collectives[rank, WORLD] += 1
            for function, size in parts:
                self._record(rank, WORLD, function, [[size]], ["Float"], part=True)
            self._record(rank, WORLD, "coalesced", [], [], **how)

    def _record(self, rank, group, name, sizes, dtypes, *, p2p=False, part=False, stuck=False, started=True):
        entries, id = self._entries[rank], self._own(rank).index(group)
        ended, began = not (stuck or part), self._timed and started and not part
        at = self._began_ns + len(entries) * 10**6
        numbers = self._collectives[rank, group], self._transfers[rank, group]
        entries.append(
            {
                "record_id": len(entries),
                "pg_id": id,
                "process_group": (group, self._groups[group][0]),
                "thread_name": "python",
                "thread_id": "140664911965056",
                "collective_seq_id": numbers[0],
                "p2p_seq_id": numbers[1],
                "op_id": sum(numbers),
                "profiling_name": f"nccl:{name}",
                "time_created_ns": at,
                "input_sizes": sizes,
                "input_dtypes": dtypes,
                "output_sizes": [list(size) for size in sizes],
                "output_dtypes": list(dtypes),
                "state": "completed" if ended else "started" if began else "scheduled",
                "time_discovered_started_ns": at + 1 if began else None,
                "time_discovered_completed_ns": at + 2 if ended else None,
                "retired": ended,
                "timeout_ms": 600_000,
                "is_p2p": p2p,
            }
        )
        if not part:
            status = self._statuses[rank].setdefault(str(id), {})
            for field, reached in (("enqueued", True), ("started", began), ("completed", ended)):
                key = f"last_{field}_collective"
                status[key] = numbers[p2p] if reached else status.get(key, -1)

    def _own(self, rank):
        return [name for name, (_, ranks) in self._groups.items() if name == WORLD or rank in ranks]

    def document(self, rank, *, keep=2000, only_active=False):
        used = [name for id, name in enumerate(self._own(rank)) if str(id) in self._statuses[rank] or name == WORLD]
        entries = self._entries[rank][-keep:]
        return {
            "version": "2.10",
            "pg_config": {
                name: {"name": name, "desc": self._groups[name][0], "ranks": str(self._groups[name][1])}
                for name in used
            },
            "comm_lib_version": "2.27.3",
            "pg_status": self._statuses[rank],
            "entries": [entry for entry in entries if not (only_active and entry["state"] == "completed")],
        }

    def write(self, folder, ranks=None, name="nccl_trace_rank_{}", **options):
        for rank in self.everyone if ranks is None else ranks:
            path, document = folder / name.format(rank), self.document(rank, **options)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(json.dumps(document).encode() if ".json" in name else pickle.dumps(document, 2))
        return folder


def trained(size, steps=5, **options):
    job = Recorders(size, **options)
    for _ in range(steps):
        job.call()
    return job


def stalled(size=4, culprit=2, steps=5):
    job = trained(size, steps)
    job.call(set(job.everyone) - {culprit}, stuck=True)
    return job
