"""Scripts for whatever can crash or hang. `_child.ask` runs each in a process of its own, and calls its `answer`."""
