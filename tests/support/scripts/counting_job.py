"""A job that prints each signal that it gets, a line each, and ends with status 3 at SIGRTMAX."""

import os
import signal

every = signal.valid_signals()
signal.pthread_sigmask(signal.SIG_BLOCK, every)
print(f"job {os.getpid()}", flush=True)
while (number := signal.sigwait(every)) != signal.SIGRTMAX:
    print(number, flush=True)
os._exit(3)
