"""The flags and help text of the commands. Most modules have the name of the folder that does their work.

A command imports its implementation only when it runs, so that it does not wait for the libraries of the others.
"""
