"""Formats the text that several commands print: log lines, diagnoses, tables and time reports."""
