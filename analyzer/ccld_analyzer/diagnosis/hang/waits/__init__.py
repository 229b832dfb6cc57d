"""Builds the wait-for graph, which shows the ranks that are in each unfinished operation, and those it waits for."""
