"""Random callbacks from several threads, under each sanitizer. CCLD_TEST_SEEDS runs a longer campaign."""

import os
import subprocess
import time

import pytest

from ccld_probe.agent.ranks.rings import Rings
from ccld_probe.agent.ring import layout
from ccld_probe.agent.ring.reader import Ring
from ccld_probe.agent.uplink.encoder import Encoder
from support.analyzers import AnalyzerWithoutDatabase
from support.native import build

SEEDS = int(os.environ.get("CCLD_TEST_SEEDS", 2))
# Enough to go round the log, and the tables of operations and of communicators.
TURNS = 120_000
# It wants every event. Each handle that it is given back must be one of its own.
ANOTHER_PROFILER = """
#include <assert.h>
static int own;
static int init(void **context, long id, int *mask) { *context = &own; __atomic_store_n(mask, 0xffff, 0); return 0; }
static int start(void *context, void **handle) { assert(context == &own); *handle = &own; return 0; }
static int other(void *handle) { assert(handle == &own); return 0; }
#define OFFER(version) void *ncclProfiler_v##version[] = {"another", init, start, other, other, other};
OFFER(4) OFFER(5) OFFER(6) OFFER(7)
"""


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_no_sequence_of_callbacks_harms_the_process_or_tears_a_record(tmp_path, sanitizers, caplog):
    program = build("callback_fuzz.c", tmp_path, "-O1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
    another = tmp_path / "another.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", another], input=ANOTHER_PROFILER, text=True, check=True)
    for seed in range(SEEDS):
        rings = tmp_path / "rings"
        settings = {"CCLD_RING_DIR": rings, "CCLD_RUN": "test", "CCLD_DETAIL": "links", "NCCL_ALLGATHERV_ENABLE": "0"}
        settings["CCLD_NEXT_PROFILER"] = another if seed % 2 else "none"
        # The sanitizers' fixed address ranges can collide with a new kernel's random ones.
        command = ["setarch", "--addr-no-randomize", program, str(seed), str(TURNS)]
        if subprocess.run([*command[:2], "true"], capture_output=True).returncode:
            del command[:2]
        run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert (run.returncode, run.stderr) == (0, ""), f"seed {seed}\n{run.stderr}"

        (path,) = rings.iterdir()
        ring = Ring(path)
        header = ring.header()
        records = ring.new_records(header, last_time=True)
        assert (len(records), ring.dropped) == (layout.RECORD_COUNT, 0)
        assert header["tickets"] > layout.OPERATION_COUNT and header["communicators"] > layout.COMMUNICATOR_COUNT
        assert ((records["kind"] == layout.RECORD_FINISH) & (records["flags"] == 0)).any() and len(ring.links())
        ring.close()

        analyzer, reader = AnalyzerWithoutDatabase(), Rings(rings)
        for batch in Encoder("node").batches(reader.read(time.monotonic()), {}):
            analyzer.take(batch)
        analyzer.review()
        reader.close()
        assert not [record for record in caplog.records if record.exc_info]
        path.unlink()
