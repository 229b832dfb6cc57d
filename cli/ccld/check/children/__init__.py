"""Scripts for the checks that can crash or hang. `child.ask` runs each in a subprocess, and calls its `answer`."""
