"""The shared vocabulary: verdicts, report models and the drain rule. This file imports nothing, so rules stay pure."""
