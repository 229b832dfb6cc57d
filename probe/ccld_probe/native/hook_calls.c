/* What the PyTorch hook calls, through ctypes, on any thread that holds the GIL. hook/_library.py declares these. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "probe.h"

static atomic_bool plugin_loaded;
/* Not thread-local, since a thread's first use of that may allocate. If two threads call at once, one goes unnamed. */
static _Atomic pthread_t calling_thread;
static const char *_Atomic calling_group;
static _Atomic uint64_t followed_call; /* the communicator << 32 | the peer, of a call that the hook follows */
static atomic_bool following;

void note_plugin_loaded(void) { plugin_loaded = true; }

const char *group_being_called(void) {
  const char *group = calling_group;
  return group && pthread_equal(calling_thread, pthread_self()) ? group : NULL;
}

void note_bypass(void) {
  struct ring *ring = LOAD(the_ring);
  if (ring && !(LOAD(ring->header.notes) & NOTE_BYPASS)) atomic_fetch_or(&ring->header.notes, NOTE_BYPASS);
}

struct hook_call hook_call_under_way(void) {
  uint64_t call = followed_call;
  return (struct hook_call){(uint32_t)(call >> 32), call ? (int32_t)call : -1,
                            pthread_equal(calling_thread, pthread_self())};
}

bool hook_may_be_making_communicator(void) {
  struct ring *ring = LOAD(the_ring);
  return following && ring && (LOAD(ring->header.joining) || calling_group);
}

/* Says that the hook follows PyTorch's calls to NCCL by itself, so that the plugin adds only their links. */
EXPORT void ccld_following(void) { following = true; }

EXPORT int ccld_detail(void) {
  struct ring *ring = LOAD(the_ring);
  return ring ? (int)ring->header.detail : DETAIL_OFF;
}

EXPORT void ccld_note(uint32_t notes) {
  struct ring *ring = LOAD(the_ring);
  if (ring) atomic_fetch_or(&ring->header.notes, notes);
}

EXPORT int ccld_plugin_loaded(void) { return plugin_loaded; }

EXPORT int ccld_open(int rank, int world_size, const char *rendezvous) {
  return ring_open(IDENTITY_TORCH, rank, world_size, rendezvous) != NULL;
}

EXPORT void ccld_warn(const char *message) { warn_once("%s", message); }

EXPORT uint32_t ccld_group_open(uint64_t id, int rank, int size, const char *name) {
  struct ring *ring = LOAD(the_ring);
  return ring ? communicator_open(ring, id, rank, size, CLOCK_OF_HOST, name) : 0;
}

EXPORT void ccld_group_close(uint32_t number) { operations_close(LOAD(the_ring), number); }

/* Says that this rank may wait where the ring does not show it, so that it is never convicted of a hang. */
EXPORT void ccld_group_lost(void) {
  struct ring *ring = LOAD(the_ring);
  if (ring) atomic_fetch_add(&ring->header.communicators_lost, 1);
}

EXPORT void ccld_joining(int entering) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return;
  if (entering) { /* whatever it was leaving for, it has gone on */
    atomic_fetch_add(&ring->header.joins, 1);
    STORE(ring->header.departure, DEPARTURE_NONE);
    STORE(ring->header.ending, ENDING_NONE);
    atomic_fetch_and(&ring->header.notes, ~(uint32_t)NOTE_TIMED_OUT);
    ring->header.exception[0] = 0;
    STORE(ring->header.lost_worker, 0);
  }
  atomic_fetch_add(&ring->header.joining, entering ? 1 : (uint32_t)-1);
  atomic_fetch_add(&ring->header.transitions, 1);
}

/* Says whom the coming group creation, or first call, needs. Ranks that do not fit are left unknown. */
EXPORT void ccld_joining_with(const char *ranks) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return;
  size_t room = sizeof ring->header.joining_with;
  snprintf(ring->header.joining_with, room, "%s", strlen(ranks) < room ? ranks : "");
}

/* Enters a call to a device's library, or with null leaves it. The name must outlive the call. */
EXPORT void ccld_calling(const char *group) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return;
  calling_thread = pthread_self();
  calling_group = group;
  followed_call = 0;
  atomic_fetch_add(&ring->header.calling, group ? 1 : (uint32_t)-1);
  atomic_fetch_add(&ring->header.transitions, 1);
}

/* Tells the plugin which followed communicator the call under way is for. */
EXPORT void ccld_calling_on(uint32_t number, int peer) { followed_call = (uint64_t)number << 32 | (uint32_t)peer; }

/* NCCL 2.27 does not tell the plugin of a capture. A communicator gets its group's name only with an operation. */
EXPORT void ccld_captured(const char *group) {
  struct ring *ring = LOAD(the_ring);
  bool found = false;
  for (int unnamed = 0; ring && !found && unnamed < 2; unnamed++) {
    for (size_t i = 0; i < RING_COMMUNICATORS; i++) {
      struct communicator *communicator = communicator_find(ring, LOAD(ring->communicators[i].number));
      if (!communicator || communicator->clock != CLOCK_OF_GPU) continue;
      if (unnamed ? LOAD(communicator->named) : strncmp(communicator->name, group, NAME_BYTES - 1) != 0) continue;
      communicator_flag(ring, communicator, COMMUNICATOR_CAPTURED);
      found = true;
    }
  }
}

/* Counts a transfer that has no operation yet, or with -1 stops counting it. */
static void count_transfer(struct ring *ring, const struct signature *signature, int change) {
  struct peer *peer = signature->peer < 0 ? NULL : peer_find(ring, signature->communicator, signature->peer);
  enum direction direction = direction_of(signature);
  if (peer) STORE(peer->started[direction], ADD(peer->submitted[direction], (uint64_t)change));
}

/* Before a call to a device's library, which may block. Returns a collective's number, for ccld_leave. */
EXPORT uint64_t ccld_enter(uint32_t number, int function, int dtype, int flags, int peer, uint64_t bytes) {
  struct ring *ring = LOAD(the_ring);
  struct communicator *communicator = communicator_find(ring, number);
  if (!communicator) return 0;
  struct signature signature = signature_from(number, function, dtype, flags, peer, bytes);
  if (!is_point_to_point(&signature)) return operation_call(ring, communicator, signature);
  count_transfer(ring, &signature, 1);
  return 0;
}

/* After it, with the same arguments. The operation has at most been queued, and nothing more will be heard of it. */
EXPORT void ccld_leave(uint32_t number, int function, int dtype, int flags, int peer, uint64_t bytes, uint64_t call,
                       int accepted) {
  struct ring *ring = LOAD(the_ring);
  struct communicator *communicator = communicator_find(ring, number);
  if (!communicator) return;
  struct signature signature = signature_from(number, function, dtype, flags | OPERATION_UNOBSERVABLE, peer, bytes);
  if (is_point_to_point(&signature)) count_transfer(ring, &signature, -1);
  if (accepted) {
    if (flags & OPERATION_CAPTURED) communicator_flag(ring, communicator, COMMUNICATOR_CAPTURED);
    operation_submit(ring, communicator, signature, call, 0);
  } else if (call) {
    operation_uncall(ring, communicator, signature, call);
  }
}

/* Takes back the count of operations that the plugin records too. */
EXPORT void ccld_discount(uint64_t operations) {
  struct ring *ring = LOAD(the_ring);
  if (ring) atomic_fetch_sub(&ring->header.operations, operations);
}

EXPORT uint64_t ccld_begin(uint32_t number, int function, int dtype, int flags, int peer, uint64_t bytes) {
  struct ring *ring = LOAD(the_ring);
  struct communicator *communicator = communicator_find(ring, number);
  if (!communicator) return 0;
  struct signature signature = signature_from(number, function, dtype, flags, peer, bytes);
  uint64_t call = is_point_to_point(&signature) ? 0 : operation_call(ring, communicator, signature);
  uint64_t ticket = operation_submit(ring, communicator, signature, call, 0);
  struct operation *operation = operation_find(ring, ticket);
  if (operation) operation_start(ring, operation, operation->submitted_ns);
  return ticket;
}

EXPORT void ccld_wait(uint64_t ticket) {
  struct ring *ring = LOAD(the_ring);
  struct operation *operation = operation_find(ring, ticket);
  if (!operation) return;
  if (operation->signature.kind != RECORD_BACKGROUND) /* a background thread may have called since this was posted */
    communicator_set_background(communicator_slot(ring, operation->signature.communicator), false);
  if (operation->signature.flags & OPERATION_ASYNC) STORE(operation->awaited, 1);
  operation_occupy(ring, operation, host_ns());
}

/* The rank has waited for no operation since then, by CLOCK_MONOTONIC. 0 says only that such times are being noted. */
EXPORT void ccld_overlapped(uint64_t since_ns) {
  struct ring *ring = LOAD(the_ring);
  uint64_t now = host_ns();
  if (ring) operations_overlapped(ring, since_ns ? since_ns : now, now);
}

/* A receive from any source counts for its peer once that is known. */
EXPORT void ccld_received_from(uint64_t ticket, int source) {
  struct ring *ring = LOAD(the_ring);
  struct operation *operation = operation_find(ring, ticket);
  struct peer *peer = operation ? peer_find(ring, operation->signature.communicator, source) : NULL;
  if (peer) raise_to(&peer->started[DIRECTION_RECV], ADD(peer->submitted[DIRECTION_RECV], 1));
}

EXPORT void ccld_end(uint64_t ticket, int flags) { operation_finish(LOAD(the_ring), ticket, host_ns(), (uint8_t)flags); }

EXPORT void ccld_retract(uint64_t ticket) { operation_retract(LOAD(the_ring), ticket, host_ns()); }

EXPORT void ccld_training_thread(uint32_t tid, uint64_t ident) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return;
  STORE(ring->header.training_ident, ident);
  STORE(ring->header.training_tid, tid);
}

EXPORT void ccld_step(void) {
  struct ring *ring = LOAD(the_ring);
  if (ring) atomic_fetch_add(&ring->header.steps, 1);
}

/* An entry of gc.callbacks, called at each collection's start and stop. It is C because a signal's exception that
 * is raised inside a Python callback is swallowed. */
EXPORT void ccld_collection(void *phase, void *details) {
  static uint64_t since_ns;
  (void)phase, (void)details;
  struct ring *ring = LOAD(the_ring);
  if (ring && since_ns) {
    atomic_fetch_add(&ring->header.collections, 1);
    atomic_fetch_add(&ring->header.collection_ns, host_ns() - since_ns);
  }
  since_ns = since_ns ? 0 : host_ns();
}

/* Python removes its signal handlers before the library's destructor can see them. */
EXPORT void ccld_exiting(void) {
  struct ring *ring = LOAD(the_ring);
  if (ring) note_exit(ring);
}

EXPORT void ccld_departure(int departure) {
  struct ring *ring = LOAD(the_ring);
  if (ring) STORE(ring->header.departure, (uint32_t)departure);
}

/* An exception that is on its way, and may yet be caught. Empty for none. */
EXPORT void ccld_raising(const char *name) {
  struct ring *ring = LOAD(the_ring);
  if (ring) snprintf(ring->header.exception, sizeof ring->header.exception, "%s", name);
}

/* A worker that dies once the rank is failing or exiting is not why it does. */
EXPORT void ccld_worker_lost(uint32_t pid, int status) {
  struct ring *ring = LOAD(the_ring);
  if (!ring || ring->header.exception[0] || LOAD(ring->header.ending) != ENDING_NONE) return;
  STORE(ring->header.worker_lost_after, LOAD(ring->header.operations));
  STORE(ring->header.lost_worker_status, (uint32_t)status);
  STORE(ring->header.lost_worker, pid);
}

EXPORT void ccld_exception(const char *name, int by_signal) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return;
  snprintf(ring->header.exception, sizeof ring->header.exception, "%s", name);
  STORE(ring->header.ending, by_signal ? ENDING_SIGNAL : ENDING_EXCEPTION);
}
