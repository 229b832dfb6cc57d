/* What the hook learns of a rank's part in training. It calls these with the GIL held: one writer at a time. */
#include <string.h>

#include "probe.h"

/* Takes a struct slips without its check. */
EXPORT void ccld_slips(const char *slips) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return;
  uint64_t words[SLIP_WORDS];
  memcpy(words + 1, slips, sizeof words - sizeof *words);
  words[0] = checksum(0, words + 1, SLIP_WORDS - 1);
  copy_words(ring->header.slips, words, sizeof words);
}

EXPORT void ccld_dispatched(uint64_t tokens) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return;
  BUMP(ring->header.tokens, tokens);
  BUMP(ring->header.dispatches, 1);
}
