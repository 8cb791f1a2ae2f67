"""The settings of other libraries, which they take from the environment."""

import os


def quieten_libraries() -> None:
    """Idle BLAS threads would compete with the engine, and gRPC's fork hooks only log noise."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
