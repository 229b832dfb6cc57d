"""When the analyzer sheds load, and how it corrects for batches that it reads late."""

import itertools
from signal import SIGSEGV, SIGTERM

from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.ingest.inbox import Inbox
from ccld_analyzer.monitor.ledger import Ledger
from ccld_analyzer.service.lag import Lag
from ccld_analyzer.service.load import Load
from support import served
from support.batches import change_rank


def test_a_burst_sheds_nothing_and_each_relapse_sheds_for_longer():
    load, idle_s, shedding = Load(), 0.0, []
    for now in range(200):
        # A burst; and then more than it can take, unless it sheds.
        idle_s += 0.8 if load.shedding or not (10 < now < 18 or now > 30) else 0
        load.note(now, idle_s)
        shedding.append(load.shedding)
    assert not any(shedding[:35])
    spells = [len(list(spell)) for sheds, spell in itertools.groupby(shedding) if sheds]
    assert spells[0] >= 20 and spells[1] > 1.8 * spells[0]


def test_a_death_that_is_read_late_keeps_its_place_before_the_one_that_it_caused():
    def died(rank, signal):
        batch = served.batch("job", crashed=rank, size=4)
        change_rank(batch, rank, signal=signal, ending=0, exception="", liveness_ns=0)
        return batch

    def only(batch, ranks):
        for rank in set(range(4)) - ranks:
            change_rank(batch, rank, process=0)
            batch.ranks[rank].ClearField("identity")
        return batch

    attempts, lag = Attempts(), Lag(accepted_at=0)
    inbox = Inbox(attempts)
    inbox.take(served.batch("job", size=4), 99, lag.of(99 * 10**9, 99))
    # Rank 0 crashes at 100, and the launcher ends rank 1 a moment later. The first news is read at 102.
    inbox.take(only(died(1, SIGTERM), {1, 2, 3}), 100.3)
    inbox.take(only(died(0, SIGSEGV), {0}), 102, lag.of(100 * 10**9, 102))
    inbox.take(only(died(1, SIGTERM), {2, 3}), 103)
    inbox.settle(103)
    (attempt,) = attempts
    ledger = Ledger(attempt.job, attempt.launch)
    assert [[one.rank for one in found.culprits] for found in ledger.review(103, 1e9, ended=False)] == [[0]]
