"""Real jobs in which one rank is late: because it receives more tokens, or by itself."""

from support.faults.silent import start
from support.lab import TIMEOUT_S, verdict

EXPERTS = """
for step in range(10_000):
    sent = [100 + 100 * (peer == 1 and step >= {hot_from}) + (peer + rank + step) % 3 for peer in range(size)]
    counts = torch.empty(size, dtype=torch.int64)
    dist.all_to_all_single(counts, torch.tensor(sent))
    received, tokens, back = counts.tolist(), torch.empty(int(counts.sum()), 4), torch.empty(sum(sent), 4)
    dist.all_to_all_single(tokens, torch.ones(sum(sent), 4), received, sent)
    time.sleep({work} / 3000 * ({slower} if rank == 1 and step >= 60 else 1))
    dist.all_to_all_single(back, tokens, sent, received)
    optimizer.step()
"""


def test_a_late_rank_has_a_hot_expert_only_if_its_tokens_explain_it(lab, cluster):
    imbalance, straggler = ("computation_slow/workload_imbalance", [], [1]), ("computation_slow/straggler", [1], [])
    by_tokens, never = "len(tokens)", 10**6
    scenes = {
        (60, by_tokens, 1): imbalance,
        (never, by_tokens, 2): straggler,
        (60, by_tokens, 3): straggler,
        (0, "300", 1.5): straggler,  # it always had more tokens, and was on time with them
    }
    scripts = {key: EXPERTS.format(hot_from=key[0], work=key[1], slower=key[2]) for key in scenes}
    watches = {key: start(lab, cluster, 3, "optimizer = sgd(net)", script)[1] for key, script in scripts.items()}
    for key, expected in scenes.items():
        watch = watches[key]
        assert watch.until(lambda found, expected=expected: expected in map(verdict, found), TIMEOUT_S), str(watch)
    hot = watches[60, by_tokens, 1]
    hot.look()
    assert straggler not in map(verdict, hot.ever) and any("router" in one["action"] for one in hot.ever), str(hot)
