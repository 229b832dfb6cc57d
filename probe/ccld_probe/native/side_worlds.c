/* Tells a rank's helper, which makes a world of its own beside the rank's, from a rank that another rank started. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "probe.h"

static atomic_bool side_world;

bool is_in_side_world(void) { return side_world; }

/* Ranks may spell one host differently. A file has no port, and is compared whole. */
static const char *port_of(const char *rendezvous) {
  const char *colon = strrchr(rendezvous, ':');
  return colon ? colon : rendezvous;
}

/* Compares the world that this process is joining with that in an ancestor's ring. Makes system calls. */
EXPORT void ccld_compare_worlds(const char *path, int pid, int rank, int world_size, const char *rendezvous) {
  struct header theirs;
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return;
  bool whole = pread(file, &theirs, sizeof theirs, 0) == (ssize_t)sizeof theirs;
  close(file);
  if (!whole || LOAD(theirs.magic) != RING_MAGIC || theirs.pid != (uint64_t)pid) return;
  theirs.rendezvous[sizeof theirs.rendezvous - 1] = 0;
  bool peer = rank != theirs.rank && world_size == theirs.world_size &&
              !strcmp(port_of(rendezvous), port_of(theirs.rendezvous));
  /* Helpers are at most one for each rank. A larger world is a job that the ancestor drives. */
  if (LOAD(theirs.notes) & NOTE_IN_WORLD && !peer && world_size <= theirs.world_size) side_world = true;
}

EXPORT void ccld_left_world(void) {
  struct ring *ring = LOAD(the_ring);
  if (ring) atomic_fetch_and(&ring->header.notes, ~(uint32_t)NOTE_IN_WORLD);
}
