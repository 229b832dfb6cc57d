"""The log lines that ccld recognises, in one file for each program. See LogPattern for how to add one."""
