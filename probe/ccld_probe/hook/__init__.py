"""The part of ccld that runs inside a training process.

This folder is relocatable: it needs Python 3.9, torch and nothing else, and imports its own modules relatively.
"""
