"""The main loops of `ccld agent` and `ccld analyzer`: start-up, security options, signals and systemd."""
