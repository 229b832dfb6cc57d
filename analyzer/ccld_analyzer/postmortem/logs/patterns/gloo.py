"""gloo's errors on connections."""

from functools import partial

from ...evidence import LinkTrouble
from ..pattern import LogPattern
from .nccl import link_error, rank_says

PATTERNS = (
    LogPattern(
        b"gloo/transport/",
        r"(?:Connection closed by peer|Read error) \[(?P<peer>[\da-f.:]{1,45})\]:\d+",
        partial(link_error, LinkTrouble.CLOSED_BY_PEER),
        (
            "[../gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.6]:40000.",
            "[../gloo/transport/tcp/pair.cc:537] Read error [10.0.0.6]:40000: Connection reset by peer.",
        ),
    ),
    LogPattern(
        b"gloo/transport/",
        r"op\.preamble\.length <= op\.nbytes\. \d+ vs \d+",
        partial(link_error, LinkTrouble.SIZE_MISMATCH),
        ("[enforce fail at ../gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 1024 vs 512.",),
    ),
    LogPattern(
        b"gloo/transport/",
        r"Timed out waiting \d+ms for .*",
        rank_says,
        ("[../gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 4000ms for recv operation to complete",),
    ),
)
