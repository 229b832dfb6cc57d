/* An operation's way through the ring: called, submitted, started, finished. */
#include <string.h>

#include "probe.h"

/* Slots tried before an operation is given up as unobservable. This bounds the write path when the table is full. */
#define SLOT_TRIES 32
#define TIME_BITS 52
#define TIME_MASK ((UINT64_C(1) << TIME_BITS) - 1)
/* Threads report a little out of order. A step back of more than this is a clock that was reset. */
#define REORDER_NS (INT64_C(60) * 1000000000)
#define UNTIMED (OPERATION_CAPTURED | OPERATION_UNOBSERVABLE | OPERATION_UNTRUSTED | OPERATION_FAILED)

void record_append(struct ring *ring, const struct record *record) {
  uint64_t words[RECORD_WORDS];
  memcpy(words, record, sizeof words);
  uint64_t index = ADD(ring->header.records, 1) - 1;
  words[0] = checksum(index, words + 1, RECORD_WORDS - 1);
  copy_words(ring->log[index & log_mask], words, sizeof words);
}

void occupancy_change(struct occupancy *occupancy, uint64_t at_ns, int change) {
  uint64_t state = LOAD(occupancy->state), running, next;
  int64_t elapsed;
  do {
    running = state >> TIME_BITS;
    elapsed = (int64_t)((at_ns - state) << (64 - TIME_BITS)) >> (64 - TIME_BITS);
    bool late = state && elapsed < 0 && elapsed > -REORDER_NS;
    next = (running + (uint64_t)change) << TIME_BITS | ((late ? state : at_ns) & TIME_MASK);
  } while (!atomic_compare_exchange_weak(&occupancy->state, &state, next));
  if (state && elapsed > 0) atomic_fetch_add(running ? &occupancy->busy_ns : &occupancy->idle_ns, (uint64_t)elapsed);
}

bool occupancy_running(struct occupancy *occupancy) { return LOAD(occupancy->state) >> TIME_BITS; }

static struct communicator *communicator_of(struct ring *ring, const struct signature *signature) {
  return communicator_slot(ring, signature->communicator);
}

static struct signature signature_of(const struct operation *operation) {
  struct signature signature;
  copy_words(&signature, &operation->signature, sizeof signature);
  return signature;
}

struct counters {
  shared_u64 *submitted, *started;
};

/* The counters that number this operation. A receive from any source has none. */
static struct counters counters_of(struct ring *ring, const struct signature *signature) {
  struct communicator *communicator = communicator_of(ring, signature);
  if (!is_point_to_point(signature)) return (struct counters){&communicator->submitted, &communicator->started};
  if (signature->peer < 0) return (struct counters){NULL, NULL};
  struct peer *peer = peer_find(ring, signature->communicator, signature->peer);
  if (peer) return (struct counters){&peer->submitted[direction_of(signature)], &peer->started[direction_of(signature)]};
  atomic_fetch_or(&communicator->flags, COMMUNICATOR_PEERS_LOST);
  return (struct counters){NULL, NULL};
}

/* One call's term of the rolling hash: a sum, so that it needs no lock, of terms that know their place. */
static uint64_t hash_term(const struct signature *signature, uint64_t call) {
  uint64_t shape = (uint64_t)(uint32_t)signature->peer << 16 | (uint64_t)signature->dtype << 8 | signature->function;
  return mix(mix(mix(RING_MAGIC, call), shape), signature->flags & OPERATION_UNEVEN ? 0 : signature->bytes);
}

uint64_t operation_call(struct ring *ring, struct communicator *communicator, struct signature signature) {
  struct record record = {.signature = signature, .call = ADD(communicator->calls, 1)};
  uint64_t term = hash_term(&signature, record.call);
  record.sequence = ADD(communicator->call_hash, term);
  record.signature.kind = RECORD_CALL;
  record.signature.step = (uint32_t)LOAD(ring->header.steps);
  if (signature.flags & OPERATION_CAPTURED) communicator_flag(ring, communicator, COMMUNICATOR_CAPTURED);
  else operations_add(ring, communicator, 1);
  record_append(ring, &record);
  return record.call;
}

void operation_uncall(struct ring *ring, struct communicator *communicator, struct signature signature, uint64_t call) {
  atomic_fetch_sub(&communicator->calls, 1);
  atomic_fetch_sub(&communicator->call_hash, hash_term(&signature, call));
  if (!(signature.flags & OPERATION_CAPTURED)) operations_add(ring, communicator, -1);
}

/* A collective that has held its slot for a whole lap of tickets, while later ones completed, was never reported to end. */
static void give_up_if_passed(struct ring *ring, struct operation *slot) {
  uint64_t ticket = LOAD(slot->state) >> 8;
  struct signature signature = signature_of(slot);
  struct communicator *communicator = communicator_of(ring, &signature);
  bool by_nccl = PEEK(communicator->clock) == CLOCK_OF_GPU && !is_point_to_point(&signature);
  if (by_nccl && PEEK(slot->sequence) < LOAD(communicator->completed))
    operation_finish(ring, ticket, 0, OPERATION_UNOBSERVABLE);
}

static struct operation *claim(struct ring *ring, uint64_t *ticket) {
  for (int tries = 0; tries < SLOT_TRIES; tries++) {
    *ticket = ADD(ring->header.tickets, 1);
    struct operation *slot = &ring->operations[*ticket % RING_OPERATIONS];
    uint64_t vacant = PHASE_FREE;
    if (atomic_compare_exchange_strong(&slot->state, &vacant, *ticket << 8 | PHASE_CLAIMED)) return slot;
    give_up_if_passed(ring, slot);
  }
  return NULL;
}

static void fill_totals(struct ring *ring, struct record *record) {
  struct communicator *communicator = communicator_of(ring, &record->signature);
  if (record->signature.kind == RECORD_BACKGROUND) return;
  atomic_fetch_add(record->signature.flags & UNTIMED ? &communicator->untimed : &communicator->timed, 1);
  record->signature.kind = RECORD_FINISH;
  record->busy_ns = LOAD(communicator->occupancy.busy_ns);
  record->idle_ns = LOAD(ring->header.occupancy[PEEK(communicator->clock) & 1].idle_ns);
  record->total_bytes = ADD(communicator->bytes, record->signature.bytes);
}

static void log_finish(struct ring *ring, struct record *record) {
  fill_totals(ring, record);
  record_append(ring, record);
}

static void publish(struct operation *slot, uint64_t ticket, struct signature signature, uint64_t call,
                    uint64_t sequence, uint32_t channels, enum phase phase) {
  uint64_t words[OPERATION_CHECKED_WORDS] = {0, 0, 0, call, sequence, host_ns()};
  memcpy(words, &signature, sizeof signature);
  POKE(slot->check, checksum(ticket, words, OPERATION_CHECKED_WORDS));
  copy_words(&slot->signature, words, sizeof words);
  POKE(slot->channels, channels);
  STORE(slot->start_ns, 0);
  STORE(slot->end_ns, 0);
  STORE(slot->channels_started, 0);
  STORE(slot->channels_stopped, 0);
  STORE(slot->occupying, 0);
  STORE(slot->state, ticket << 8 | phase);
}

uint64_t operation_submit(struct ring *ring, struct communicator *communicator, struct signature signature,
                          uint64_t call, uint32_t channels) {
  struct counters counters = counters_of(ring, &signature);
  uint64_t sequence = counters.submitted ? ADD(*counters.submitted, 1) : 0, ticket = 0;
  signature.step = (uint32_t)LOAD(ring->header.steps);
  /* NCCL 2.27 to 2.30: a replay that follows an eager call is not counted on the host, which is then behind for good. */
  uint32_t flags = LOAD(communicator->flags);
  if (flags & COMMUNICATOR_UNTRUSTED || (flags & COMMUNICATOR_CAPTURED && !(flags & COMMUNICATOR_REPLAYS_TIMED)))
    signature.flags |= OPERATION_UNTRUSTED;
  if (!call || signature.flags & OPERATION_CAPTURED) operations_add(ring, communicator, 1);
  if (flags & COMMUNICATOR_BACKGROUND) signature.kind = RECORD_BACKGROUND;

  struct operation *slot = signature.flags & OPERATION_UNOBSERVABLE ? NULL : claim(ring, &ticket);
  if (!slot) {
    if (signature.flags & OPERATION_UNOBSERVABLE && PEEK(communicator->clock) == CLOCK_OF_HOST)
      communicator_flag(ring, communicator, COMMUNICATOR_CALLS_ONLY);
    /* It may well have started, and no rank must be blamed for a start that we could not see. */
    if (counters.started) raise_to(counters.started, sequence);
    struct record record = {.signature = signature, .call = call, .sequence = sequence, .submitted_ns = host_ns()};
    record.signature.flags |= OPERATION_UNOBSERVABLE;
    log_finish(ring, &record);
    return 0;
  }
  publish(slot, ticket, signature, call, sequence, channels, PHASE_SUBMITTED);
  return ticket;
}

static void change_occupancy(struct ring *ring, const struct signature *signature, uint64_t at_ns, int change) {
  if (signature->kind == RECORD_BACKGROUND) return;
  struct communicator *communicator = communicator_of(ring, signature);
  struct occupancy *rank = &ring->header.occupancy[PEEK(communicator->clock) & 1];
  if (!at_ns) at_ns = LOAD(rank->state);
  occupancy_change(&communicator->occupancy, at_ns, change);
  occupancy_change(rank, at_ns, change);
}

void operation_occupy(struct ring *ring, struct operation *operation, uint64_t start_ns) {
  struct signature signature = signature_of(operation);
  if (!(signature.flags & UNTIMED) && !atomic_exchange(&operation->occupying, 1))
    change_occupancy(ring, &signature, start_ns, 1);
  atomic_fetch_add(&ring->header.transitions, 1);
}

void operation_start(struct ring *ring, struct operation *operation, uint64_t start_ns) {
  uint64_t submitted = (LOAD(operation->state) & ~UINT64_C(0xff)) | PHASE_SUBMITTED;
  if (!atomic_compare_exchange_strong(&operation->state, &submitted, submitted + 1)) return;
  STORE(operation->start_ns, start_ns);
  struct signature signature = signature_of(operation);
  struct counters counters = counters_of(ring, &signature);
  if (counters.started) raise_to(counters.started, PEEK(operation->sequence));
  if (!(signature.flags & OPERATION_DEFERRED)) operation_occupy(ring, operation, start_ns);
}

/* Takes the operation out of the table, for exactly one caller, and describes it. */
static bool release(struct ring *ring, uint64_t ticket, uint64_t end_ns, struct record *record) {
  struct operation *operation = operation_find(ring, ticket);
  if (!operation) return false;
  uint64_t state = LOAD(operation->state);
  if (state >> 8 != ticket || (state & 0xff) < PHASE_SUBMITTED ||
      !atomic_compare_exchange_strong(&operation->state, &state, ticket << 8 | PHASE_CLAIMED))
    return false;
  *record = (struct record){.signature = signature_of(operation), .call = PEEK(operation->call),
                            .sequence = PEEK(operation->sequence), .submitted_ns = PEEK(operation->submitted_ns),
                            .start_ns = LOAD(operation->start_ns), .end_ns = end_ns};
  bool was_running = atomic_exchange(&operation->occupying, 0);
  if (was_running) change_occupancy(ring, &record->signature, end_ns, -1);
  if (was_running) record->signature.flags &= (uint8_t)~OPERATION_DEFERRED;
  STORE(operation->state, PHASE_FREE);
  return true;
}

void operation_finish(struct ring *ring, uint64_t ticket, uint64_t end_ns, uint8_t flags) {
  struct record record;
  if (!release(ring, ticket, end_ns, &record)) return;
  struct communicator *communicator = communicator_of(ring, &record.signature);
  record.signature.flags |= flags;
  bool doubtful = !record.start_ns || end_ns < record.start_ns || LOAD(communicator->flags) & COMMUNICATOR_UNTRUSTED;
  if (!(flags & OPERATION_FAILED) && doubtful) record.signature.flags |= OPERATION_UNTRUSTED;
  if (!(flags & OPERATION_FAILED) && !is_point_to_point(&record.signature))
    raise_to(&communicator->completed, record.sequence);
  if (!(record.signature.flags & UNTIMED)) raise_to(&communicator->settled_call, record.call);
  log_finish(ring, &record);
}

void operation_retract(struct ring *ring, uint64_t ticket, uint64_t end_ns) {
  struct record record;
  if (!release(ring, ticket, end_ns, &record)) return;
  struct communicator *communicator = communicator_of(ring, &record.signature);
  struct counters counters = counters_of(ring, &record.signature);
  if (counters.submitted) STORE(*counters.started, ADD(*counters.submitted, (uint64_t)-1));
  if (record.call) operation_uncall(ring, communicator, record.signature, record.call);
  else operations_add(ring, communicator, -1);
  atomic_fetch_add(&ring->header.transitions, 1);
}

uint64_t operation_count(struct ring *ring, const struct signature *signature, int change) {
  struct counters counters = counters_of(ring, signature);
  if (!counters.submitted) return 0;
  uint64_t sequence = ADD(*counters.submitted, (uint64_t)change);
  STORE(*counters.started, sequence);
  return sequence;
}

uint64_t operation_show(struct ring *ring, struct signature signature, uint64_t sequence, bool started) {
  uint64_t ticket;
  struct operation *slot = claim(ring, &ticket);
  if (!slot) return 0;
  shared_u64 *highest = counters_of(ring, &signature).started;
  if (!started && highest && sequence && LOAD(*highest) >= sequence) STORE(*highest, sequence - 1);
  uint64_t call = is_point_to_point(&signature) ? 0 : sequence;
  publish(slot, ticket, signature, call, sequence, 0, started ? PHASE_STARTED : PHASE_SUBMITTED);
  if (started) STORE(slot->start_ns, host_ns());
  return ticket;
}

void operation_hide(struct ring *ring, uint64_t ticket) {
  struct record record;
  if (!release(ring, ticket, 0, &record)) return;
  shared_u64 *highest = counters_of(ring, &record.signature).started;
  if (highest) raise_to(highest, record.sequence);
  atomic_fetch_add(&ring->header.transitions, 1);
}

void operation_account(struct ring *ring, struct record *record) {
  change_occupancy(ring, &record->signature, record->start_ns, 1);
  change_occupancy(ring, &record->signature, record->end_ns, -1);
  fill_totals(ring, record);
}

void operations_overlapped(struct ring *ring, uint64_t start_ns, uint64_t end_ns) {
  record_append(ring, &(struct record){.signature.kind = RECORD_OVERLAP, .start_ns = start_ns, .end_ns = end_ns});
}

void operations_close(struct ring *ring, uint32_t number) {
  struct communicator *communicator = communicator_find(ring, number);
  if (!communicator) return;
  for (size_t i = 0; i < RING_OPERATIONS; i++) {
    uint64_t ticket = LOAD(ring->operations[i].state) >> 8;
    struct operation *operation = operation_find(ring, ticket);
    if (operation && signature_of(operation).communicator == number)
      operation_finish(ring, ticket, 0, OPERATION_FAILED);
  }
  communicator_flag(ring, communicator, COMMUNICATOR_CLOSED);
}
