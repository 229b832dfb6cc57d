"""The flags and help text of each command, one module for each.

A command imports its implementation only when it runs, so that it does not wait for the libraries of the others.
"""
