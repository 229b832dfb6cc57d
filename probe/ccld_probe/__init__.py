"""The probe: `hook` and `native` run inside a rank, and `agent` reads their rings on the node."""
