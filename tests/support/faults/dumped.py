"""What `ccld diagnose` is to make of a trial's Flight Recorder dumps."""

from ccld_analyzer.postmortem.diagnose import diagnose
from support.lab import verdict

from . import recorder
from .watch import ranks

_UNDETERMINED = "undetermined/insufficient_evidence"
# Their faulty ranks can run no thread, or have been killed.
_NO_DUMP = {"holds_the_gil", "is_stopped", "is_killed", "is_terminated", "loses_its_host"}
# Dumps show no death, root, link, transfer or creation of a group.
_NO_EVIDENCE = _NO_DUMP | {
    *("raises", "raises_in_a_ring", "has_another_root", "loses_its_link", "loses_one_path"),
    *("both_send", "both_receive", "is_late_for_init"),
}
# Every collective of every rank has finished, just as in a healthy job's dumps.
_NO_TRACE = {"is_late_for_a_group"}


def check_dumps(trial):
    """Returns the diagnoses."""
    case = trial.case
    mute = {rank for rank, process in enumerate(trial.processes) if (process.poll() or 0) < 0}
    mute |= set(case.faulty if case.name in _NO_DUMP else ())
    folder = recorder.collect(trial.lab.folder, set(range(case.layout.size)) - mute)
    found = diagnose([str(folder)]).model_dump(mode="json")["diagnoses"]
    kinds, suspects = [verdict(diagnosis)[0] for diagnosis in found], ranks(found, "suspects")
    if case.name in _NO_TRACE:
        assert not found
    elif case.name in _NO_EVIDENCE or case.layout.pipeline > 1:
        assert kinds == [_UNDETERMINED] and not ranks(found, "culprits"), found
        assert not suspects or not set(suspects).isdisjoint(case.faulty), found
    elif mute or any(process.poll() or "Traceback" in process.err for process in trial.processes):
        # Which ranks gloo aborts, or cuts off, varies. Enough may be left for the verdict, or only for a suspect.
        assert case.is_right(found) or not ranks(found, "culprits"), found
        assert set(kinds) <= {_UNDETERMINED, *case.fault.kinds}, found
        assert set(case.faulty) <= {*suspects, *ranks(found, "culprits")}, found
    else:
        assert case.is_right(found), found
    return found
