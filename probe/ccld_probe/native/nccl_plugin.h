/* What the NCCL plugin's files share. As in probe.h, a function takes no lock, allocates nothing and makes no system
 * call unless it says so. */
#ifndef CCLD_NCCL_PLUGIN_H
#define CCLD_NCCL_PLUGIN_H

#include "nccl_interface.h"
#include "probe.h"

/* Handles are tagged integers, never pointers. Children arrive long after their parent has stopped, and under PXN
 * from another process, so a handle must be safe to meet when it is stale or was never ours. */
enum handle_kind {
  HANDLE_CONTEXT = 1, HANDLE_GROUP, HANDLE_GROUP_CALL, HANDLE_CALL, HANDLE_CAPTURED_CALL, HANDLE_OPERATION,
  HANDLE_CHANNEL, HANDLE_CHANNEL_BEHIND, HANDLE_LINK, HANDLE_STEP,
  HANDLE_UNWANTED, HANDLE_SHARED, /* only beside another profiler */
};
#define VALUE_BITS 56

static inline void *make_handle(enum handle_kind kind, uint64_t value) {
  return (void *)(uintptr_t)((uint64_t)kind << VALUE_BITS | value);
}

static inline enum handle_kind kind_of(const void *handle) { return (enum handle_kind)((uintptr_t)handle >> VALUE_BITS); }

static inline uint64_t value_of(const void *handle) { return (uintptr_t)handle & ((UINT64_C(1) << VALUE_BITS) - 1); }

#define CONTEXTS 2048
#define CHANNELS 64

/* What NCCL says of a communicator at its init. */
struct introduction {
  int interface; /* the version that NCCL calls us by */
  int release;   /* the newest version that this NCCL has, which tells its release */
  int *mask;     /* one for all of an NCCL library's communicators */
  const char *name;
  uint64_t id;
  int nodes, size, rank;
  void *logger;
};

/* NCCL counts a channel's work on the host and on the GPU. A host that is behind reports an earlier work's times. */
struct channel {
  shared_u64 behind_from; /* the first ticket that gets false times, or 0 */
  shared_u64 witness;     /* the ticket and the time of a start that later ones must follow */
  shared_u64 witness_ns;
};

/* One of NCCL's communicators. */
struct context {
  shared_u32 number; /* unique in this process; 0 while the slot is free or being filled */
  atomic_bool taken;

  _Atomic int interface, release, size, rank, local_ranks;
  int *_Atomic mask;
  shared_u64 id;
  any_word name[NAME_BYTES / 8];

  atomic_bool by_pytorch;
  atomic_bool entered;     /* an entry of its own in the ring has been asked for */
  shared_u32 own;          /* that entry's number */
  shared_u32 hooks;        /* the number of the hook's communicator that it is bound to */
  _Atomic int only_peer;   /* in a bound pair, the other end's rank in the hook's communicator; else -1 */
  _Atomic int first_link;  /* what its links add to a channel's number, or -1 if it has no links */

  atomic_bool has_pool;    /* NCCL has made its proxy's pool in /dev/shm */
  atomic_bool captured;
  atomic_bool out_of_step; /* it has sent to itself or been captured */
  _Atomic int group_root;  /* the root of a broadcast in the group that is being called, or -1 */
  shared_u32 group;        /* that group's number */
  shared_u64 transfers;    /* sends and receives called */
  shared_u64 next_number[FUNCTION_REDUCE + 1]; /* by function: what NCCL should number the next collective; v4 only */
  void *_Atomic queued;    /* the latest call outside a graph, until NCCL's proxy has it */
  shared_u64 behind;       /* a bit for each channel that is */
  struct channel channels[CHANNELS];

  const struct nccl_profiler *_Atomic next; /* the other profiler, if its init succeeded */
  void *_Atomic next_context;
  _Atomic int next_mask; /* what it wanted at the latest call */
};

/* nccl_contexts.c */

extern struct context contexts[CONTEXTS];
/* Differs between processes, since those in different containers may have one pid. */
extern shared_u32 context_prefix;
extern _Atomic int own_pid;

/* Null if the table is full. Makes a system call. */
struct context *context_open(const struct introduction *introduction);
void context_close(struct context *context);
/* Contexts with a higher index have never been used. */
size_t contexts_used(void);
/* Gives it an entry of its own in the ring, once. */
void context_enter(struct ring *ring, struct context *context);
/* At a call or an operation: the entry to record it in, or null if the hook records it or there is no room. */
struct communicator *context_recorder(struct ring *ring, struct context *context, bool at_call);
struct link *context_link(struct ring *ring, struct context *context, int peer, int channel, enum direction direction);

static inline void *handle_of_context(struct context *context) {
  return context ? (void *)((uintptr_t)LOAD(context_prefix) << 32 | LOAD(context->number)) : NULL;
}

static inline struct context *context_numbered(uint32_t number) {
  struct context *context = &contexts[number % CONTEXTS];
  return number && LOAD(context->number) == number ? context : NULL;
}

/* Null unless the handle is this process's, and its communicator is open. */
static inline struct context *context_find(const void *handle) {
  return (uintptr_t)handle >> 32 == LOAD(context_prefix) ? context_numbered((uint32_t)(uintptr_t)handle) : NULL;
}

/* nccl_events.c: the callbacks that record. */

/* Locks and makes system calls. */
struct context *events_init(const struct introduction *introduction);
int events_start_v4(void *context, void **handle, struct nccl_event *event);
int events_start(void *context, void **handle, struct nccl_event *event);
int events_stop(void *handle);
int events_state(void *handle, int state, const uint64_t *argument);
int events_finalize(void *context);

/* nccl_channels.c */

static inline uint64_t first_channels(unsigned count) { return count < CHANNELS ? (UINT64_C(1) << count) - 1 : UINT64_MAX; }

/* Operations that are submitted from now on get no times from these. */
void channels_fall_behind(struct ring *ring, struct context *context, uint64_t channels);
void *channel_started(struct ring *ring, struct context *context, const struct nccl_event *event);
void channel_stopped(struct ring *ring, const void *handle, uint64_t gpu_ns);

/* nccl_mask.c */

/* The other profiler writes here, where alone it would write to NCCL's mask. */
extern int next_profilers_mask;

/* Chooses the events at the first init, and reviews them at each. Locks and makes system calls. */
void mask_choose(struct ring *ring, struct context *context);
/* Brings NCCL's mask up to date with ours and the other profiler's. */
void mask_publish(void);
void mask_publish_to(struct context *context);
bool kernel_events_on(void);
bool link_events_on(void);
void kernel_events_end(struct ring *ring);

/* nccl_hazards.c: what keeps kernel events from hanging NCCL, or from being believed when they are false. */

/* Reads the environment. */
void hazards_prepare(void);
bool broadcasts_are_silent(struct context *context);
void hazards_at_call(struct ring *ring, struct context *context, const struct signature *signature, void *call,
                     const void *group);
void hazards_at_operation(struct context *context, const void *call);
void hazards_at_send_to_self(struct ring *ring, struct context *context, unsigned channels);
void hazards_after_launch(struct context *context);

/* nccl_memory.c: all make system calls. */

int local_ranks(const struct introduction *introduction);
/* Whether /dev/shm holds the pools that kernel events would make, and with `generous` far more. */
bool memory_allows_kernel_events(bool generous);
/* Gives the ring up if NCCL is about to need its room. */
void memory_yield_to(const struct introduction *introduction);

/* nccl_next.c: both make system calls. */

/* The library that NCCL would have loaded as its profiler without ccld, or null. */
void *next_library(void);
const struct nccl_profiler *next_interface(void *library, int version);

/* nccl_forward.c: the callbacks that record, and pass each event on to the other profiler. */

void forward_init(struct context *context, const struct nccl_profiler *next, const struct introduction *introduction);
int forward_start_v4(void *context, void **handle, struct nccl_event *event);
int forward_start(void *context, void **handle, struct nccl_event *event);
int forward_stop(void *handle);
int forward_state(void *handle, int state, const uint64_t *argument);
int forward_finalize(void *context);

/* nccl_plugin.c */

/* What NCCL finds under the name ncclProfiler_vN. Makes system calls. */
const struct nccl_profiler *plugin_for(int version);

/* ring_file.c */

/* Frees the ring's pages for good, if they are on this device. The process then runs unwatched. Locks. */
bool ring_give_back(uint64_t device);

/* surroundings.c: all make system calls. */

/* A variable's value as a count, or 0. */
uint64_t counted_setting(const char *name);
/* The device of an absolute path, or with an empty path of the open file. 0 if there is none. */
uint64_t device_of(int file, const char *path);
bool library_is_loaded(const char *name_begins);
/* Tells the agent that having no ring does not make this a rank that never joined. */
void mark_as_unwatched(void);

#endif
