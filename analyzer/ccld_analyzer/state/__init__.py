"""The state of a job, whether it comes from agents, from files or from the simulator. `job.Job` is the root.

The state is kept in tables of numpy columns. A rank's or member's "row" is its index in its table. A field that ends in
`_at` is in seconds, on the clock of whoever feeds the state and never on a rank's clock.
"""
