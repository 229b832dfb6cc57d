"""The entry point. It often starts in a job's environment, so it cleans `sys.path` before it imports anything else."""

import os
import site
import sys


def main() -> None:
    _remove_job_paths()
    import logging

    from .errors import BadInput
    from .output import messages

    messages.log_to_stderr(logging.WARNING)
    try:
        if sys.argv[1:2] == ["run"]:
            from .run import start

            start.run(sys.argv[2:])
        elif sys.argv[1:] == ["check", "--health"]:  # a broken dependency must not fail a scheduler's check
            from .check.health import check_health

            status = check_health()
        else:
            from .commands import app

            status = app.call()
    except BadInput as error:
        print(f"ccld: error: {messages.plain(error)}", file=sys.stderr)
        status = error.exit_code
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)


def _remove_job_paths() -> None:
    """Remove PYTHONPATH's folders from `sys.path`, and the working directory if `python -m` added it.

    Otherwise a job's own `rich.py`, or its older protobuf, would replace ccld's. The variable stays set, for the job.
    """
    variable = os.environ.get("PYTHONPATH")
    users = {os.path.abspath(folder) for folder in variable.split(os.pathsep)} if variable else set()
    if getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "") == "ccld.__main__":
        users.add(os.getcwd())
    # Python lists each folder only once, so a folder that ccld needs must stay even if PYTHONPATH has it too.
    standard = os.path.dirname(os.__file__)
    interpreters = {standard, os.path.join(standard, "lib-dynload")}
    packages = {os.path.dirname(os.path.dirname(__file__)), *site.getsitepackages(), site.getusersitepackages()}
    users -= interpreters | packages
    kept = [folder for folder in sys.path if folder not in users]
    sys.path[:] = sorted(kept, key=lambda folder: folder not in interpreters)
    # The job's sitecustomize has already run. A thread that it started would take the job's signals, so re-execute.
    if os.path.dirname(getattr(sys.modules.get("sitecustomize"), "__file__", None) or "") in users:
        start = f"import sys; sys.path[:] = {sys.path!r}; from ccld.main import main; main()"
        os.execv(sys.executable, [sys.executable, "-E", "-c", start, *sys.argv[1:]])
