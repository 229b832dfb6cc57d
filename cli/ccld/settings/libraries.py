"""Default settings for numpy and gRPC, which read them from the environment when they are imported."""

import os


def configure_libraries() -> None:
    """Keep numpy to one thread, and turn gRPC's own log off. Call this before either library is imported."""
    # Otherwise numpy starts a thread for each core. Each reserves memory, and spins after every small product.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # otherwise gRPC logs every lost connection
