/* What the probe's C files share. Unless it says otherwise, any thread may call a function here, and the function
 * takes no lock, allocates nothing and makes no system call. */
#ifndef CCLD_PROBE_H
#define CCLD_PROBE_H

#include <stdbool.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>

#include "ring_format.h"

#define EXPORT __attribute__((visibility("default")))
#define LOAD(field) atomic_load_explicit(&(field), memory_order_acquire)
#define STORE(field, value) atomic_store_explicit(&(field), (value), memory_order_release)
#define ADD(field, amount) (atomic_fetch_add_explicit(&(field), (amount), memory_order_acq_rel) + (amount))
/* For a field with one writer at a time, which spares the locked instruction. */
#define BUMP(field, amount) STORE(field, LOAD(field) + (amount))
/* For the plain fields of a slot, which a thread with a stale handle may read while the slot changes hands. */
#define PEEK(field) __atomic_load_n(&(field), __ATOMIC_RELAXED)
#define POKE(field, value) __atomic_store_n(&(field), (value), __ATOMIC_RELAXED)

typedef uint64_t __attribute__((may_alias)) any_word;

static inline void copy_words(void *to, const void *from, size_t bytes) {
#pragma GCC unroll 12 /* a record's words */
  for (size_t i = 0; i < bytes / 8; i++) POKE(((any_word *)to)[i], PEEK(((const any_word *)from)[i]));
}

static inline uint64_t host_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static inline void raise_to(shared_u64 *field, uint64_t value) {
  uint64_t seen = LOAD(*field);
  while (seen < value && !atomic_compare_exchange_weak(field, &seen, value)) {}
}

static inline uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
  return hash ^ (hash >> 32);
}

static inline uint64_t checksum(uint64_t index, const uint64_t *words, size_t count) {
  uint64_t check = mix(RING_MAGIC, index);
#pragma GCC unroll 12
  for (size_t i = 0; i < count; i++) check = mix(check, words[i]);
  return check;
}

/* ring_file.c */

/* Null until the ring is open, if it cannot be opened, and in a forked child. */
extern struct ring *_Atomic the_ring;
/* The log's length less one. Set before the ring is open, and kept out of the file, which its owner can change. */
extern uint32_t log_mask;
/* Opens the ring on first use and says who this process is. Locks and makes system calls. */
struct ring *ring_open(enum identity_source source, int rank, int world_size, const char *rendezvous);
/* Makes a system call. */
void note_exit(struct ring *ring);

/* ring_space.c */

/* In place of an errno value: live rings, or other users', take all that rings may. */
#define SHARE_USED_UP (-1)
/* How the name of a `ccld run`'s private ring directory begins. */
#define PRIVATE_PREFIX "ccld-run-"
uint32_t records_that_fit(const struct statvfs *space);
/* Removes dead rings until `file`, which has its size but no pages yet, fits. Returns 0, an errno value or
 * SHARE_USED_UP. Allocates and makes system calls. */
int make_room(const char *directory, int file, const struct statvfs *space);
/* Removes all of this user's. `file` is this rank's own ring. */
void remove_dead_rings(const char *directory, int file);

/* sha256.c */

#define SHA256_HEX_BYTES 65
void sha256_hex(const char *text, char hex[SHA256_HEX_BYTES]);

/* surroundings.c: all make system calls. */

/* As fstatat. It follows no symbolic link at the path's end, and an empty path means `directory` itself. */
int status_of(int directory, const char *path, struct stat *status);
/* In seconds of the wall clock. */
time_t process_began_s(void);
const char *ring_directory(void);
enum detail chosen_detail(void);
void describe_process(struct header *header);
/* Prints one line, unless another rank of this job on this node has. */
void warn_once(const char *format, ...) __attribute__((format(printf, 1, 2)));
void warn_if_unwatched(const struct header *header);

/* communicators.c */

/* Returns the communicator's number, or 0 if the table is full. */
uint32_t communicator_open(struct ring *ring, uint64_t id, int rank, int size, enum clock clock, const char *name);
void communicator_name(struct communicator *communicator, const char *name);
/* These return null if there is no room, and make the entry on first use. */
struct peer *peer_find(struct ring *ring, uint32_t communicator, int peer);
struct link *link_find(struct ring *ring, uint32_t communicator, int peer, int channel, enum direction direction);

static inline struct communicator *communicator_slot(struct ring *ring, uint32_t number) {
  return &ring->communicators[number % RING_COMMUNICATORS];
}

static inline void communicator_flag(struct ring *ring, struct communicator *communicator, uint32_t flags) {
  if ((LOAD(communicator->flags) & flags) == flags) return;
  atomic_fetch_or(&communicator->flags, flags);
  atomic_fetch_add(&ring->header.transitions, 1);
}

/* Null unless the number is that of an open communicator. */
static inline struct communicator *communicator_find(struct ring *ring, uint32_t number) {
  if (!ring || !number) return NULL;
  struct communicator *found = communicator_slot(ring, number);
  return LOAD(found->number) == number && !(LOAD(found->flags) & COMMUNICATOR_CLOSED) ? found : NULL;
}

/* background.c */

void communicator_set_background(struct communicator *communicator, bool background);
/* Sets the flag by the thread that is calling NCCL, which this must be. */
void communicator_take_role(struct communicator *communicator);

static inline bool communicator_in_background(struct communicator *communicator) {
  return LOAD(communicator->flags) & COMMUNICATOR_BACKGROUND;
}

/* side_worlds.c */

bool is_in_side_world(void);

/* operations.c */

/* The rank's count of operations shows its progress, so it leaves out those of background threads. */
static inline void operations_add(struct ring *ring, struct communicator *communicator, int change) {
  if (!communicator_in_background(communicator)) atomic_fetch_add(&ring->header.operations, (uint64_t)change);
}

static inline struct signature signature_from(uint32_t number, int function, int dtype, int flags, int peer,
                                              uint64_t bytes) {
  return (struct signature){.communicator = number, .peer = peer, .bytes = bytes, .function = (uint8_t)function,
                            .dtype = (uint8_t)dtype, .flags = (uint8_t)flags};
}

static inline bool is_point_to_point(const struct signature *signature) {
  return signature->function == FUNCTION_SEND || signature->function == FUNCTION_RECV;
}

static inline enum direction direction_of(const struct signature *signature) {
  return signature->function == FUNCTION_SEND ? DIRECTION_SEND : DIRECTION_RECV;
}

/* Null unless the ticket is that of an unfinished operation. */
static inline struct operation *operation_find(struct ring *ring, uint64_t ticket) {
  if (!ring) return NULL;
  struct operation *slot = &ring->operations[ticket % RING_OPERATIONS];
  uint64_t state = LOAD(slot->state);
  return state >> 8 == ticket && (state & 0xff) >= PHASE_SUBMITTED ? slot : NULL;
}

/* Logs a collective call and returns its number. */
uint64_t operation_call(struct ring *ring, struct communicator *communicator, struct signature signature);
/* Takes back the latest collective call, which the backend refused. Its record stays in the log. */
void operation_uncall(struct ring *ring, struct communicator *communicator, struct signature signature, uint64_t call);
/* Returns the operation's ticket, or 0 if it is unobservable and so already logged. */
uint64_t operation_submit(struct ring *ring, struct communicator *communicator, struct signature signature,
                          uint64_t call, uint32_t channels);
void operation_start(struct ring *ring, struct operation *operation, uint64_t start_ns);
/* Counts a deferred operation as running from now on. */
void operation_occupy(struct ring *ring, struct operation *operation, uint64_t start_ns);
void operation_finish(struct ring *ring, uint64_t ticket, uint64_t end_ns, uint8_t flags);
/* Takes back the latest operation, which the backend refused and so never numbered. */
void operation_retract(struct ring *ring, uint64_t ticket, uint64_t end_ns);
void operations_overlapped(struct ring *ring, uint64_t start_ns, uint64_t end_ns);
/* Counts an operation as submitted and started, with no entry in the table. Returns its sequence number. */
uint64_t operation_count(struct ring *ring, const struct signature *signature, int change);
/* Puts a counted operation in the table, or with `operation_hide` takes it out again. Neither is logged. */
uint64_t operation_show(struct ring *ring, struct signature signature, uint64_t sequence, bool started);
void operation_hide(struct ring *ring, uint64_t ticket);
/* Adds the record's interval to the time in operations, and fills in its running totals. */
void operation_account(struct ring *ring, struct record *record);
void occupancy_change(struct occupancy *occupancy, uint64_t at_ns, int change);
bool occupancy_running(struct occupancy *occupancy);
void record_append(struct ring *ring, const struct record *record);
/* Logs a communicator's unfinished operations as failed, and closes it. */
void operations_close(struct ring *ring, uint32_t communicator);

/* nccl_signatures.c */

struct signature nccl_signature(const struct communicator *communicator, const char *function, const char *dtype,
                                size_t count, int peer);

/* nccl_steps.c: only the proxy thread that owns the link. */

void link_step_changed(struct link *link, int state, uint64_t bytes);
void link_step_stopped(struct link *link);

/* hook_calls.c */

/* The PyTorch group that this thread is calling NCCL for, or null. */
const char *group_being_called(void);
void note_plugin_loaded(void);
void note_bypass(void);

/* A call to NCCL that the hook records by itself. */
struct hook_call {
  uint32_t communicator; /* the hook's number in the ring, or 0 if no such call is under way */
  int peer;              /* the other end of a send or a receive, or -1 */
  bool on_this_thread;
};

struct hook_call hook_call_under_way(void);
/* Whether PyTorch is making a group or is inside a call, and the hook records its calls by itself. */
bool hook_may_be_making_communicator(void);

#endif
