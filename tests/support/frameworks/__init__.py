"""Small jobs on real frameworks, for tests/frameworks and benchmarks/healthy_frameworks.py.

`jobs/` has the scripts, `script` what they share, `catalogue` how each is launched, and `trial` runs one under ccld.
"""
