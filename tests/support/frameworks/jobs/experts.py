"""A mixture of experts, one expert a rank. Tokens travel by uneven all-to-all, and an expert's time grows with them.

Fault: the router comes to favor one expert.
"""

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.nn.parallel import DistributedDataParallel

from support.frameworks import script

TOKENS = 256


def route(step):
    """Return how many of this rank's tokens go to each expert, and how many each rank sends to this one."""
    appeal = [2.0 if script.has_struck("hot_expert", expert, step) else 1.0 for expert in range(script.RANKS)]
    sent = torch.multinomial(torch.tensor(appeal), TOKENS, replacement=True).bincount(minlength=script.RANKS)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    return sent.tolist(), received.tolist()


dist.init_process_group("gloo")
rank = dist.get_rank()
shared, expert = DistributedDataParallel(script.network()), script.network()
weights = [*shared.parameters(), *expert.parameters()]
optimizer = torch.optim.AdamW(weights)
torch.manual_seed(rank)
script.began()
for step in range(script.STEPS):
    sent, received = route(step)
    tokens = all_to_all_single_autograd(shared(script.batch(rank, step, TOKENS)), received, sent, dist.group.WORLD)
    answers = expert(tokens)
    script.compute(len(tokens) / TOKENS)
    all_to_all_single_autograd(answers, sent, received, dist.group.WORLD).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
script.leave_digest(rank, weights)
dist.destroy_process_group()
