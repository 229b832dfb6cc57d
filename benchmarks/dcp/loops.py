"""Training loops as users write them without the trainer: packed, unpadded and under DDP. Nothing here uses ccld."""

import contextlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IGNORED = -100


def attend_each(module, query, key, value, mask, *, sample_lengths, scaling, **_):
    """Attend within each sample of a packed row, as a variable-length kernel does on a GPU."""
    samples = zip(*(tensor.split(sample_lengths, dim=2) for tensor in (query, key, value)), strict=True)
    results = [scaled_dot_product_attention(*each, is_causal=True, scale=scaling) for each in samples]
    return torch.cat([result.transpose(1, 2) for result in results], dim=1), None


def flops(tokens, config):
    """The FLOPs of one causal Llama layer's forward pass over a sample."""
    return 2 * config.hidden_size * tokens * (4 * config.hidden_size + 3 * config.intermediate_size + tokens)


@dataclass(frozen=True)
class Packing:
    """The settings of a packing loop, which hold for a whole run."""

    cap: int  # max tokens in a pass; a longer sample gets a pass of its own
    layers: int = 0  # how many are recomputed
    above: int = 0  # only passes with more tokens than this recompute them

    def recomputed(self, tokens):
        return self.layers if tokens > self.above else 0

    def passes(self, ids, lengths, config):
        """Give the samples to the ranks by their FLOPs, costliest first, and pack this rank's by first fit."""
        loads, own = [0.0] * dist.get_world_size(), []
        for index in sorted(ids, key=lambda index: -lengths[index]):
            rank, tokens = loads.index(min(loads)), lengths[index]
            loads[rank] += flops(tokens, config) * (3 + self.recomputed(tokens) / config.num_hidden_layers)
            if rank == dist.get_rank():
                place = next((at for at, (held, _) in enumerate(own) if held + tokens <= self.cap), len(own))
                held, members = own[place] if place < len(own) else (0, [])
                own[place : place + 1] = [(held + tokens, [*members, index])]
        return [(members, self.recomputed(held)) for held, members in own]


class Loop:
    """Trains a Llama on packed rows, with its own attention function and transformers' own checkpointing."""

    def __init__(self, llama):
        AttentionInterface.register("each_sample", attend_each)
        llama.set_attn_implementation("each_sample")
        llama.activation_checkpointing_enable()
        self.model = torch.nn.parallel.DistributedDataParallel(llama)

    def run_pass(self, samples, recomputed, weight, last=False):
        """Run a forward and backward pass, and return its summed loss times `weight`."""
        for place, layer in enumerate(self.model.module.model.layers):
            layer.gradient_checkpointing = place < recomputed
        tokens, lengths = torch.cat(samples)[None], [len(sample) for sample in samples]
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        inputs = {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, IGNORED)}
        with contextlib.nullcontext() if last else self.model.no_sync():
            loss = weight * self.model(**inputs, sample_lengths=lengths, num_items_in_batch=1, use_cache=False).loss
            loss.backward()
        return loss.item()

    def train(self, optimizer, dataset, steps):
        """Train on steps of (all ranks' samples, this rank's passes). Return each step's mean loss."""
        losses, ranks = [], dist.get_world_size()
        for ids, passes in steps:
            weight = ranks / max(1, sum(len(dataset[index]["input_ids"]) - 1 for index in ids))
            parts = [
                self.run_pass([dataset[index]["input_ids"] for index in own], layers, weight, place == len(passes))
                for place, (own, layers) in enumerate(passes, 1)
            ]
            if not passes:  # DDP needs a backward pass on every rank
                self.run_pass([torch.zeros(2, dtype=torch.int64)], 0, 0.0, last=True)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(sum(parts) / ranks)
        dist.all_reduce(total := torch.tensor(losses, dtype=torch.float64))
        return total.numpy()
