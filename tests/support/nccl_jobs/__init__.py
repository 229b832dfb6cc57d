"""PyTorch jobs on its NCCL backend, over `tools/stand-in`, and the faults that they are put through.

`training.py` is the jobs, which know nothing of ccld. `trial.py` runs one and strikes it, for `test_nccl_jobs.py` and
`benchmarks/nccl_jobs.py`.
"""
