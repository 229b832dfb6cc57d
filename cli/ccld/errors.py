class BadInput(Exception):
    """An error that the user can fix. The command prints its message, which gives the cause and the fix, and exits."""

    exit_code = 2
