"""Reads the logs of PyTorch, NCCL, launchers and the kernel into evidence. Start at reader.py."""
