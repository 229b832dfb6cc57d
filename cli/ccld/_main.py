"""The entry point. It is often started in a job's environment, so it imports nothing until it has cleaned its path."""

import os
import site
import sys


def main() -> None:
    _leave_users_path()
    import logging

    from . import _messages
    from ._errors import BadInput

    _messages.log_to_stderr(logging.WARNING)
    try:
        if sys.argv[1:2] == ["run"]:
            from .run import start

            start.run(sys.argv[2:])
        elif sys.argv[1:] == ["check", "--health"]:  # a broken dependency must not fail a scheduler's check
            from ._check._health import check_health

            status = check_health()
        else:
            from . import _app

            status = _app.call()
    except BadInput as error:
        print(f"ccld: error: {_messages.plain(error)}", file=sys.stderr)
        status = error.exit_code
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)


def _leave_users_path() -> None:
    """Take PYTHONPATH's folders off this process's path, and the working directory that `python -m` puts there.

    A job's own `rich.py`, or its older protobuf, would otherwise replace ours. The variable stays, for the job.
    """
    variable = os.environ.get("PYTHONPATH")
    users = {os.path.abspath(folder) for folder in variable.split(os.pathsep)} if variable else set()
    if getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "") == "ccld.__main__":
        users.add(os.getcwd())
    # Python lists a folder only once, so one that is also ccld's own must stay.
    standard = os.path.dirname(os.__file__)
    interpreters = {standard, os.path.join(standard, "lib-dynload")}
    packages = {os.path.dirname(os.path.dirname(__file__)), *site.getsitepackages(), site.getusersitepackages()}
    users -= interpreters | packages
    kept = [folder for folder in sys.path if folder not in users]
    sys.path[:] = sorted(kept, key=lambda folder: folder not in interpreters)
    # The job's sitecustomize has run already. A thread that it started would take the job's signals, so start afresh.
    if os.path.dirname(getattr(sys.modules.get("sitecustomize"), "__file__", None) or "") in users:
        start = f"import sys; sys.path[:] = {sys.path!r}; from ccld._main import main; main()"
        os.execv(sys.executable, [sys.executable, "-E", "-c", start, *sys.argv[1:]])
