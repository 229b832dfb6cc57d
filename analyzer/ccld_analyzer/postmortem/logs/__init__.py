"""Reads PyTorch's, NCCL's, the launchers' and the kernel's logs into evidence."""
