"""Answers to the analyzer's requests about stalled ranks: stacks, activity, network state and earlier calls."""
