"""The `ccld` command. Its modules are private: the public surface is the command line, the report and HTTP."""
