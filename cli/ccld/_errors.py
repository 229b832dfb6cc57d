class BadInput(Exception):
    """Ends the command with one message, which names the cause and the cure."""

    exit_code = 2
