"""`ccld simulate`: a seeded model of a training cluster, whose simulated agents report to a real analyzer."""
