"""`dcp.cross_attention` and `dcp.spread`, which bring a sample's own fields, such as its caption, to its tokens.

A rank has the whole fields of every sample that it holds tokens of. So neither needs to communicate.
"""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention

from .._errors import TrainerError
from .attention import current_scope


@torch.compiler.disable  # type: ignore[untyped-decorator]
def spread(values: torch.Tensor) -> torch.Tensor:
    """Give each token its sample's value: (samples, ...) becomes (1, tokens, ...).

    Outside a trainer's batch each row is one sample, and the result is (samples, 1, ...), which broadcasts.
    """
    if not (scope := current_scope()):
        return values[:, None]
    runs = _runs(scope.pieces, "dcp.spread", values)
    parts = zip(values.split([count for count, _ in runs]), runs, strict=True)
    # Not by an index, whose backward pass would add up a sample's tokens one by one in 16 bits.
    return torch.cat([part[:, None].expand(*run, *values.shape[1:]).flatten(0, 1) for part, run in parts])[None]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def cross_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Let each token attend to its own sample's keys, in place of `scaled_dot_product_attention`.

    The query is (1, heads, tokens, width). Key and value are (samples, heads, rows, width), and a mask that hides
    padding is (samples, 1, 1, rows). Outside a trainer's batch, the query also has a row for each sample.
    """

    def attend(*tensors: torch.Tensor) -> torch.Tensor:
        return scaled_dot_product_attention(*tensors, dropout_p=dropout_p, scale=scale, enable_gqa=enable_gqa)  # type: ignore[arg-type,misc]

    of_samples = [key, value] if attn_mask is None else [key, value, attn_mask]
    if not (scope := current_scope()):
        return attend(query, *of_samples)
    shapes = [list(each.shape) for each in (query, *of_samples)]
    if (
        {len(shape) for shape in shapes} != {4}
        or shapes[0][::2] != [1, scope.tokens]
        or shapes[-1][2] not in (1, shapes[1][2])
    ):
        raise TrainerError(
            f"dcp.cross_attention got {shapes}. It takes a query of (1, heads, {scope.tokens}, width), "
            "a key and a value of (samples, heads, rows, width), and a mask of (samples, 1, 1, rows)."
        )
    runs = _runs(scope.pieces, "dcp.cross_attention", *of_samples)
    queries = query[0].split([count * tokens for count, tokens in runs], dim=1)
    parts = zip(runs, queries, *(each.split([count for count, _ in runs]) for each in of_samples), strict=True)
    results = [attend(alike.unflatten(1, run).transpose(0, 1), *others) for run, alike, *others in parts]
    return torch.cat([result.transpose(1, 2).flatten(0, 1) for result in results])[None].transpose(1, 2)


def _runs(pieces: list[int], caller: str, *of_samples: torch.Tensor) -> list[tuple[int, int]]:
    """Return (samples, tokens of each) for each run of samples of which this rank holds equally many tokens."""
    for tensor in of_samples:
        if tensor.shape[:1] != (len(pieces),):
            raise TrainerError(
                f"{caller} got {list(tensor.shape)} in a batch of {len(pieces)} samples. "
                "It takes a row for each sample: name the field in prepare's per_sample."
            )
    return [(len(list(alike)), tokens) for tokens, alike in itertools.groupby(pieces)]
