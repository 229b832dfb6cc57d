/* Communicators on which the hook follows PyTorch's calls to NCCL. The hook calls these with the GIL held.
 *
 * A call is only counted. Its operation is put in the table when PyTorch says of a resting rank that it is unfinished.
 * There "started" means that no other unfinished operation holds it up, though a compute kernel may. */
#include "probe.h"

EXPORT uint32_t ccld_followed_open(uint64_t id, int rank, int size, const char *name) {
  struct ring *ring = LOAD(the_ring);
  uint32_t number = ring ? communicator_open(ring, id, rank, size, CLOCK_OF_GPU, name) : 0;
  if (number) communicator_flag(ring, communicator_slot(ring, number), COMMUNICATOR_FOLLOWED);
  return number;
}

EXPORT void ccld_followed_flag(uint32_t number, uint32_t flags) {
  struct ring *ring = LOAD(the_ring);
  struct communicator *communicator = communicator_find(ring, number);
  if (communicator) communicator_flag(ring, communicator, flags);
}

static uint64_t launch(struct ring *ring, struct signature signature) {
  struct communicator *communicator = communicator_find(ring, signature.communicator);
  if (!communicator) return 0;
  if (!(LOAD(ring->header.notes) & NOTE_UNCONFIRMED) && !communicator_in_background(communicator))
    atomic_fetch_or(&ring->header.notes, NOTE_UNCONFIRMED);
  if (is_point_to_point(&signature)) operations_add(ring, communicator, 1);
  else operation_call(ring, communicator, signature);
  return operation_count(ring, &signature, 1);
}

/* Counts a call before it is made, since it may block. Returns its sequence number. */
EXPORT uint64_t ccld_launch(uint32_t number, int function, int dtype, int flags, int peer, uint64_t bytes) {
  return launch(LOAD(the_ring), signature_from(number, function, dtype, flags, peer, bytes));
}

/* Takes back the latest call, which PyTorch refused. */
EXPORT void ccld_unlaunch(uint32_t number, int function, int dtype, int flags, int peer, uint64_t bytes,
                          uint64_t sequence) {
  struct ring *ring = LOAD(the_ring);
  struct communicator *communicator = communicator_find(ring, number);
  if (!communicator) return;
  struct signature signature = signature_from(number, function, dtype, flags, peer, bytes);
  if (is_point_to_point(&signature)) operations_add(ring, communicator, -1);
  else operation_uncall(ring, communicator, signature, sequence);
  operation_count(ring, &signature, -1);
}

/* Counts a graph's calls as made now, so that they line up with a rank that makes the same ones without a graph. */
EXPORT void ccld_replay(const struct signature *calls, size_t count) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return;
  for (size_t i = 0; i < count; i++) launch(ring, calls[i]);
  atomic_fetch_add(&ring->header.transitions, 1);
}

EXPORT uint64_t ccld_submitted(uint32_t number) {
  struct communicator *communicator = communicator_find(LOAD(the_ring), number);
  return communicator ? LOAD(communicator->submitted) : 0;
}

/* Says that the collectives up to this one have ended. */
EXPORT void ccld_settle(uint32_t number, uint64_t sequence) {
  struct ring *ring = LOAD(the_ring);
  struct communicator *communicator = communicator_find(ring, number);
  if (!communicator || LOAD(communicator->completed) >= sequence) return;
  raise_to(&communicator->completed, sequence);
  raise_to(&communicator->settled_call, sequence);
  atomic_fetch_add(&ring->header.transitions, 1);
}

EXPORT uint64_t ccld_show(uint32_t number, int function, int dtype, int flags, int peer, uint64_t bytes,
                          uint64_t sequence, int started) {
  struct ring *ring = LOAD(the_ring);
  if (!communicator_find(ring, number)) return 0;
  return operation_show(ring, signature_from(number, function, dtype, flags, peer, bytes), sequence, started);
}

EXPORT void ccld_hide(uint64_t ticket) { operation_hide(LOAD(the_ring), ticket); }

/* Says whether the table now has every operation that has not ended. */
EXPORT void ccld_confirm(int confirmed) {
  struct ring *ring = LOAD(the_ring);
  if (!ring || !(LOAD(ring->header.notes) & NOTE_UNCONFIRMED) == !!confirmed) return;
  atomic_fetch_xor(&ring->header.notes, NOTE_UNCONFIRMED);
  atomic_fetch_add(&ring->header.transitions, 1);
}
