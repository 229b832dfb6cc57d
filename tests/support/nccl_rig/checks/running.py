"""Runs a script's checks, and reports each on a line of its own."""

import json
import os
import traceback


def run_checks(namespace, *arguments, label=""):
    """Call each function whose name starts with `check_`, in order."""
    for name, check in list(namespace.items()):
        if name.startswith("check_"):
            try:
                check(*arguments)
                failure = None
            except Exception:
                failure = traceback.format_exc()
            os.write(1, json.dumps([label + name.removeprefix("check_"), failure]).encode() + b"\n")


def error_of(function, *arguments):
    """Give the text of what the call raises, or an empty one."""
    try:
        function(*arguments)
    except Exception as error:
        return str(error)
    return ""
