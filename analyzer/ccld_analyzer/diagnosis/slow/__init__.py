"""The slow rules, one in each file. `rules.py` lists them, and `measures/` has the statistics that they share."""
