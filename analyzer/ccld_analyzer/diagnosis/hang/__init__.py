"""The rules that diagnose hangs, deaths and mismatched calls. Each has a file, and rules.py lists them in order."""
