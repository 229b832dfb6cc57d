"""What goes wrong outside the ranks. Each function acts on a running trial."""

import signal


def cut_off(trial):
    trial.network.cut(*trial.case.faulty)


def cut_between(trial):
    trial.network.cut_between(*trial.case.faulty)


def kill_agent(trial):
    trial.second_agent.end()


def freeze_node(trial):
    """No socket closes, as when a host loses power."""
    for process in (trial.second_agent, *(trial.processes[rank] for rank in trial.case.faulty)):
        process.send_signal(signal.SIGSTOP)
