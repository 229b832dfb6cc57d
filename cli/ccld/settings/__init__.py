"""Reads and validates what the user configures: option values, the TOML file, tokens and certificates."""
