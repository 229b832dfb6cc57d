"""The `ccld` command. It has no Python API: programs use the command line, the report file and HTTP.

`main` calls `commands`, which declares the flags. Each command's work is in `run`, `services`, `client`, `check`,
`diagnose`, `deploy`, `demo` or `simulation`. These do not import each other, and share the remaining modules.
"""
