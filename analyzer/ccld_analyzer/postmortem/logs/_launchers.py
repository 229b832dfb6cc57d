"""What launchers say of a job's start and end, and the lines of a crash that name no rank."""

import re
from collections.abc import Hashable, Iterator

from .._evidence import MAX_RANKS
from ._attempts import Timeline
from ._facts import Ended, Folded, Symptom, Told, WorldSize
from ._lines import Keyword, Line
from ._prefixes import origin, quoted, short_host, time_in
from ._tracebacks import excepthook_rank

# Other nodes' lines may come between those of a report.
_NEARBY_LINES = 40

#   rank      : 11 (local_rank: 3)
_RANK = re.compile(r"\brank\s*: (\d{1,6}) \(local_rank: \d+\)", re.ASCII)
#   host      : node-b.cluster.example
_HOST = re.compile(r"\bhost\s*: (\S+)$")
#   exitcode  : -9 (pid: 4321)
_STATUS = re.compile(r"\bexitcode\s*: (-?\d{1,3}) \(pid: (\d{1,9})\)", re.ASCII)
# E0309 10:15:02.123000 4300 torch/distributed/elastic/multiprocessing/api.py:1002] failed (exitcode: -9) local_rank: 3
#   (pid: 4321) of binary: /usr/bin/python
_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: \d+ \(pid: (\d{1,9})\)", re.ASCII)
_LAUNCHER_PID = re.compile(r"\.\d{6} (\d+) ", re.ASCII)
# W0309 10:15:02.123000 4300 torch/distributed/elastic/multiprocessing/api.py:1028] Sending process 4322 closing signal
_TOLD = re.compile(r"Sending process (\d{1,9}) closing signal", re.ASCII)
#   restart_count=1
_RESTARTS = re.compile(r"\brestart_count=(\d{1,6})$", re.ASCII)
#   global_world_sizes=[16, 16, 16, 16, 16, 16, 16, 16]
_WORLD = re.compile(r"global_world_sizes=\[(\d{1,6})[,\]]", re.ASCII)
# Setting OMP_NUM_THREADS environment variable for each process to be 1 in default, ...
_LAUNCH = "OMP_NUM_THREADS environment variable"
_SYMPTOMS = re.compile(
    # srun: error: node-b: task 3: Out Of Memory
    r"srun: error: (?:\S+ tasks? [\d,-]+: (?P<fate>Killed|Out Of Memory|Segmentation fault|Bus error"
    # srun: error: node-b: task 5: Exited with exit code 1
    r"|Aborted|Illegal instruction|Floating point exception|Exited with exit code)|Node failure).*"
    # slurmstepd: error: Detected 1 oom_kill event in StepId=8841.0. Some of the step tasks have been OOM Killed.
    r"|Detected \d+ oom[-_]kill event.*"
    # mpirun noticed that process rank 5 with PID 4321 on node node-b exited on signal 9 (Killed).
    r"|(?:process rank \d+ with PID \d+ on node \S+ )?exited on signal \d+.*"
    # mpirun detected that one or more processes exited with non-zero status, thus causing
    r"|one or more processes exited with non-zero status"
    # [ERROR] [launch.py:325:sigkill_handler] ['python', 'train.py'] exits with return code = -11
    r"|exits with return code = -?[1-9]\d*"
    # slurmstepd: error: *** JOB 8841 ON node-a CANCELLED AT 2026-03-09T10:15:02 DUE TO NODE FAILURE, SEE ... ***
    r"|\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+ DUE TO NODE FAILURE.*"
    # torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 3/4 clients joined.
    r"|Timed out after \d+ seconds waiting for clients\. \d+/\d+ clients joined",
    re.ASCII,
)
_CRASH = re.compile(
    # RuntimeError: CUDA error: uncorrectable ECC error encountered
    #   what():  CUDA error: uncorrectable ECC error encountered
    r"(?:(?:Runtime|Accelerator|OutOfMemory)Error:|what\(\):) +(?:CUDA error|CUDA out of memory|NCCL error).*"
    # train.sh: line 3:  4321 Segmentation fault      (core dumped) python train.py
    r"|(?:Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point exception) +\(core dumped\)"
)
# slurmstepd: error: *** JOB 8841 ON node-a CANCELLED AT 2026-03-09T10:15:02 DUE TO TIME LIMIT ***
_CANCELLED = re.compile(r"\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED AT ")
# ... ran for 600012 milliseconds before timing out. [repeated 7x across cluster]
_FOLDED = re.compile(r"(?:(?P<traceback>\[rank\d+\]: [\w.]+Error)|WorkNCCL|last completed).*\[repeated \d+x across")


class Launchers:
    keywords: tuple[Keyword, ...] = (
        b"local_rank: ",
        b" closing signal",
        b"restart_count=",
        b"global_world_sizes",
        _LAUNCH.encode(),
        # Each keyword is a pass over the log, so these share two.
        re.compile(rb"rror: (?:CUDA |NCCL e|Detected \d|(?<=srun: error: )|(?<=CUDA error: ))"),
        re.compile(rb"xit(?:ed on signal|ed with non-zero|s with return code)"),
        b" CANCELLED AT ",
        b"(core dumped)",
        b" clients joined",
        b"x across cluster]",
    )

    def __init__(self, timeline: Timeline, file: str) -> None:
        self._timeline, self._file = timeline, file
        self._reports = 0

    def read(self, line: Line) -> None:
        timeline, text, label = self._timeline, line.text, line.origin.label
        timeline.cancelled |= bool(_CANCELLED.search(text))
        if (rank := _RANK.search(text)) and int(rank[1]) < MAX_RANKS:
            self._read_report(line, int(rank[1]))
        elif failed := _FAILED.search(text):
            status, pid = int(failed[1]), int(failed[2])
            # A launcher says this once an attempt. Containers' launchers share a pid, but end with a report.
            if (launcher := _LAUNCHER_PID.search(text)) or label:
                timeline.piece.mark((self._file, label, launcher and launcher[1], self._reports), pid)
            timeline.fail(time_in(text), death=True)
            self._ended((None, label, pid), Ended(None, line.origin.host, pid, status, True, quoted(failed[0])))
            timeline.cut()
        elif told := _TOLD.search(text):
            timeline.note(int(told[1]), Told(int(told[1])))
        elif restarts := _RESTARTS.search(text):
            timeline.launch()
            # Each node counts for itself, so a count does not tell attempts apart.
            timeline.piece.restarts = max(timeline.piece.restarts, int(restarts[1]))
        elif (world := _WORLD.search(text)) and 0 < int(world[1]) <= MAX_RANKS:
            timeline.mark("world size", int(world[1]))
            timeline.note(None, WorldSize(int(world[1])))
        elif _LAUNCH in text:
            timeline.launch()
        elif symptom := _SYMPTOMS.search(text):
            self._symptom(symptom["fate"] or symptom[0], f"The launcher says: {quoted(symptom[0])}")
        elif folded := _FOLDED.search(text):
            timeline.note(bool(folded["traceback"]), Folded(bool(folded["traceback"])))
        elif (crash := _CRASH.search(text)) and excepthook_rank(text) is None:
            where = f" on {line.origin.host}" if line.origin.host else ""
            self._symptom(crash[0], f"A process{where} whose rank is not given says: {quoted(crash[0])}")

    def _symptom(self, kind: str, sentence: str) -> None:
        """The first of each kind is kept."""
        self._timeline.fail()
        if not self._timeline.piece.get(Symptom, key := re.sub(r"\d", "", kind)[:16]):
            self._timeline.note(key, Symptom(sentence))

    def _ended(self, key: Hashable, ended: Ended) -> None:
        self._timeline.note(key, ended)
        if self._timeline.cancelled:
            self._timeline.note(ended.pid, Told(ended.pid))

    def _read_report(self, line: Line, rank: int) -> None:
        """One entry of the table that torchrun prints as it gives up."""
        before, after = (_of(line, lines(_NEARBY_LINES)) for lines in (line.before, line.after))
        host, when, index = (next(before, "") for _ in range(3))
        named, status = _HOST.search(host), _STATUS.search(next(after, ""))
        if not status:
            return
        timeline, pid, first = self._timeline, int(status[2]), index.endswith("[0]:")
        timeline.mark(("pid", rank), pid)
        timeline.fail(time_in(when), death=True)
        words = f"exitcode {status[1]} (pid {pid}), by torchrun"
        self._ended(rank, Ended(rank, short_host(named[1]) if named else None, pid, int(status[1]), first, words))
        if first:
            self._reports += 1
            timeline.cut()


def _of(line: Line, texts: Iterator[str]) -> Iterator[str]:
    return (text for text in texts if origin(text).label == line.origin.label)
