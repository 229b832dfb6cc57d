/* A trainer's plans. The hook calls these with the GIL held, so there is one writer at a time. */
#include <string.h>

#include "probe.h"

static struct plan latest;
static uint64_t step_began_ns; /* when the step before was measured, or else when this one was planned */

static uint16_t narrowed(int64_t count) { return count < 0 ? 0 : count > UINT16_MAX ? UINT16_MAX : (uint16_t)count; }

static void publish(struct ring *ring, uint64_t index) {
  uint64_t words[PLAN_WORDS];
  memcpy(words, &latest, sizeof words);
  words[0] = checksum(index, words + 1, PLAN_WORDS - 1);
  copy_words(ring->header.plan_log[index % RING_PLANS], words, sizeof words);
}

EXPORT void ccld_planned(int64_t step, double seconds, int64_t parallel_size, int64_t passes, int64_t recomputed_layers,
                         int64_t layers, int64_t tokens) {
  struct ring *ring = LOAD(the_ring);
  if (!ring || step < 0) return;
  if (!(latest.elapsed_s > 0)) step_began_ns = host_ns();
  latest = (struct plan){.step = (uint64_t)step, .tokens = tokens < 0 ? 0 : (uint64_t)tokens,
                         .planned_s = (float)seconds, .optimizer_steps = (uint32_t)LOAD(ring->header.steps),
                         .parallel_size = narrowed(parallel_size), .passes = narrowed(passes),
                         .recomputed_layers = narrowed(recomputed_layers), .layers = narrowed(layers)};
  publish(ring, LOAD(ring->header.plans));
  BUMP(ring->header.plans, 1);
}

EXPORT void ccld_measured(int64_t step, double seconds) {
  struct ring *ring = LOAD(the_ring);
  if (!ring || !LOAD(ring->header.plans) || (uint64_t)step != latest.step || latest.elapsed_s > 0) return;
  uint64_t now_ns = host_ns();
  latest.measured_s = (float)seconds;
  latest.elapsed_s = (float)(now_ns - step_began_ns + 1) / 1e9f;
  step_began_ns = now_ns;
  publish(ring, LOAD(ring->header.plans) - 1);
}
