/* The tables that are updated in place: communicators, and each one's peers and links. */
#include <string.h>

#include "probe.h"

/* A key lives within this many slots of its hash. A miss reads them all, so freeing a slot needs no tombstone. */
#define KEY_WINDOW 32

void communicator_name(struct communicator *communicator, const char *name) {
  if (!name || !*name) return;
  size_t length = strnlen(name, NAME_BYTES - 1);
  any_word padded[NAME_BYTES / 8] = {0};
  memcpy(padded, name, length);
  copy_words(communicator->name, padded, NAME_BYTES);
}

uint32_t communicator_open(struct ring *ring, uint64_t id, int rank, int size, enum clock clock, const char *name) {
  /* Going round the table keeps a closed communicator's evidence for as long as there is room. */
  for (int tries = 0; tries < RING_COMMUNICATORS; tries++) {
    uint32_t number = ADD(ring->header.communicators, 1);
    struct communicator *slot = communicator_slot(ring, number);
    uint32_t held = LOAD(slot->number), flags = LOAD(slot->flags);
    bool vacant = held ? flags & COMMUNICATOR_CLOSED : !flags;
    /* Flags that are neither empty nor closed claim the slot against another thread's lap. */
    if (!number || !vacant || !atomic_compare_exchange_strong(&slot->flags, &flags, COMMUNICATOR_UNTRUSTED)) continue;
    atomic_store(&slot->number, 0);
    struct communicator fresh = {.id = id, .rank = (uint32_t)rank, .size = (uint32_t)size, .clock = clock};
    copy_words(&slot->id, &fresh.id, sizeof fresh - offsetof(struct communicator, id));
    communicator_name(slot, name);
    STORE(slot->number, number);
    STORE(slot->flags, 0);
    atomic_fetch_add(&ring->header.transitions, 1);
    return number;
  }
  atomic_fetch_add(&ring->header.communicators_lost, 1);
  return 0;
}

/* Entries are `words` long and begin with their key. NCCL, or the GIL, keeps two threads from adding the same key. */
static shared_u64 *entry_find(struct ring *ring, shared_u64 *table, size_t entries, size_t words, uint64_t key) {
  size_t home = mix(0, key);
  for (size_t i = 0; i < KEY_WINDOW; i++) {
    shared_u64 *entry = table + (home + i) % entries * words;
    if (LOAD(*entry) == key) return entry;
  }
  for (int evicting = 0; evicting < 2; evicting++) {
    for (size_t i = 0; i < KEY_WINDOW; i++) {
      shared_u64 *entry = table + (home + i) % entries * words;
      uint64_t held = LOAD(*entry);
      uint32_t owner = (uint32_t)(held >> 32);
      if (held && (!evicting || communicator_find(ring, owner))) continue;
      if (!atomic_compare_exchange_strong(entry, &held, key)) continue;
      struct communicator *evicted = communicator_slot(ring, owner);
      if (held && LOAD(evicted->number) == owner) atomic_fetch_or(&evicted->flags, COMMUNICATOR_PEERS_LOST);
      for (size_t word = 1; word < words; word++) STORE(entry[word], 0);
      return entry;
    }
  }
  return NULL;
}

struct peer *peer_find(struct ring *ring, uint32_t communicator, int peer) {
  uint64_t key = (uint64_t)communicator << 32 | (uint32_t)peer;
  return (struct peer *)entry_find(ring, (shared_u64 *)ring->peers, RING_PEERS, sizeof(struct peer) / 8, key);
}

struct link *link_find(struct ring *ring, uint32_t communicator, int peer, int channel, enum direction direction) {
  uint64_t key = (uint64_t)communicator << 32 | (uint64_t)direction << 31 | (uint64_t)(channel & 0x7f) << 24 |
                 (uint64_t)(peer & 0xffffff);
  return (struct link *)entry_find(ring, (shared_u64 *)ring->links, RING_LINKS, sizeof(struct link) / 8, key);
}
