"""A model of a training cluster, which speaks the wire protocol and knows the truth about its own faults.

`layout` arranges ranks, `programs` says what each does, `faults` spoils some, and `cluster` executes them. `agents`
reports what can be seen of that, `watch` hands it to the analyzer, and `oracle` says what the analyzer must find.
"""
