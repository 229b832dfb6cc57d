/* The ring file, versions 1 and 2. agent/ring/layout.py restates it and docs/internals/ring.md explains it.
 * Released layouts never change: a new field takes spare bytes, and anything else is a new version. */
#ifndef CCLD_RING_FORMAT_H
#define CCLD_RING_FORMAT_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef _Atomic uint32_t shared_u32;
typedef _Atomic uint64_t shared_u64;

#define RING_MAGIC UINT64_C(0x474e4952444c4343) /* "CCLDRING" */
#define RING_VERSION 1
#define SHORT_RING_VERSION 2 /* the same, but the file ends after `log_records` records */
#define RING_COMMUNICATORS 512
#define RING_OPERATIONS 2048
#define RING_PEERS 2048
#define RING_LINKS 2048
#define RING_RECORDS 16384
#define FEWEST_RECORDS 512
#define RING_PLANS 64
#define NAME_BYTES 64

enum detail { DETAIL_OFF, DETAIL_CALLS, DETAIL_KERNELS, DETAIL_LINKS, DETAIL_AUTO };
enum clock { CLOCK_OF_HOST, CLOCK_OF_GPU };
enum identity_source { IDENTITY_NONE, IDENTITY_NCCL, IDENTITY_TORCH };
enum record_kind { RECORD_CALL = 1, RECORD_FINISH, RECORD_OVERLAP, RECORD_EXCERPT, RECORD_BACKGROUND };
enum direction { DIRECTION_SEND, DIRECTION_RECV };

enum ending {
  ENDING_NONE,              /* still running, or killed */
  ENDING_EXIT,
  ENDING_EXCEPTION,
  ENDING_SIGNAL,            /* a signal's handler raised the exception */
  ENDING_EXIT_WITH_HANDLER, /* it handles SIGTERM, so it may have been told to exit */
};

/* How the rank last parted from its world. */
enum departure {
  DEPARTURE_NONE,
  DEPARTURE_ORDERLY,     /* it destroyed the world, with no exception on its way and no handler for SIGTERM */
  DEPARTURE_LET_DOWN,    /* creating a group raised, or it is leaving with an error of gloo's transport */
};

/* What the probe has learnt of the process. */
enum note {
  NOTE_BYPASS = 1,    /* its GPU may wait for other ranks in kernels that the probe does not see */
  NOTE_TIMED_OUT = 2, /* PyTorch's watchdog has given up on an operation */
  NOTE_UNCONFIRMED = 4, /* nothing has said whether some operation on a followed communicator has ended */
  NOTE_IN_WORLD = 8,    /* it has made PyTorch's world, and has not destroyed it */
  NOTE_SIDE_WORLD = 16, /* a rank started it, and it joined a world beside that rank's: see side_worlds.c */
  NOTE_CONNECTS_UNSEEN = 64, /* nothing shows when it waits inside NCCL for a peer to connect */
};

enum function {
  FUNCTION_OTHER, FUNCTION_ALL_REDUCE, FUNCTION_ALL_GATHER, FUNCTION_REDUCE_SCATTER, FUNCTION_BROADCAST,
  FUNCTION_REDUCE, FUNCTION_ALL_TO_ALL, FUNCTION_GATHER, FUNCTION_SCATTER, FUNCTION_BARRIER,
  FUNCTION_SEND, FUNCTION_RECV,
};

enum dtype {
  DTYPE_OTHER, DTYPE_INT8, DTYPE_UINT8, DTYPE_INT32, DTYPE_UINT32, DTYPE_INT64, DTYPE_UINT64, DTYPE_FLOAT16,
  DTYPE_FLOAT32, DTYPE_FLOAT64, DTYPE_BFLOAT16, DTYPE_FLOAT8_E4M3, DTYPE_FLOAT8_E5M2, DTYPE_BOOL, DTYPE_INT16,
  DTYPE_COMPLEX64, DTYPE_COMPLEX128,
};

enum operation_flag {
  OPERATION_CAPTURED = 1,     /* recorded into, or replayed from, a CUDA graph */
  OPERATION_UNOBSERVABLE = 2, /* its start and completion cannot be seen */
  OPERATION_UNTRUSTED = 4,    /* its start and completion were reported, but may be another operation's */
  OPERATION_FAILED = 8,
  OPERATION_UNEVEN = 16,      /* its size may rightly differ between ranks */
  OPERATION_DEFERRED = 32,    /* the rank is not blocked by it until it waits for it */
  OPERATION_ASYNC = 64,       /* it runs by itself, and the script that holds its Work may have gone on */
  OPERATION_OVERLAPPING = 128, /* on the host's clock: the rank may compute while it runs */
};

enum communicator_flag {
  COMMUNICATOR_CLOSED = 1,
  COMMUNICATOR_CAPTURED = 2,   /* some call was captured, so executions no longer follow calls */
  COMMUNICATOR_UNTRUSTED = 4,  /* completions are not to be believed from here on */
  COMMUNICATOR_PEERS_LOST = 8, /* the peer table was full, so send and receive counts are incomplete */
  COMMUNICATOR_CALLS_ONLY = 16, /* no kernel events: by the detail level, or because the hook stands in for the plugin */
  COMMUNICATOR_FOLLOWED = 32,  /* the hook follows its operations on the GPU, and sees none start: see followed_calls.c */
  COMMUNICATOR_REPLAYS_TIMED = 64, /* NCCL keeps count through graphs, so a capture takes no trust from its times */
  COMMUNICATOR_BACKGROUND = 128,   /* its latest call came from a background thread: see background.c */
};

enum phase { PHASE_FREE, PHASE_CLAIMED, PHASE_SUBMITTED, PHASE_STARTED };

/* Time with, and without, at least one operation running, by one clock. */
struct occupancy {
  shared_u64 state; /* running operations in the top 12 bits, the time of the last change in the rest */
  shared_u64 busy_ns;
  shared_u64 idle_ns;
};

/* What a trainer means this rank to do in one step, and how long that took. `check` is as in a record. */
struct plan {
  uint64_t check;
  uint64_t step;
  uint64_t tokens;
  float planned_s;  /* computing, without exchanges or waits, as is the next */
  float measured_s;
  float elapsed_s;  /* the whole step, by the host's clock; 0 until it is measured */
  uint32_t optimizer_steps; /* made before it was planned */
  uint16_t parallel_size;
  uint16_t passes;
  uint16_t recomputed_layers;
  uint16_t layers;
};

#define PLAN_WORDS (sizeof(struct plan) / 8)

/* Where a replica left its routine of passes, gradient reductions and steps. ccld_proto/tables.py explains the fields. */
struct slips {
  uint64_t check; /* as in a record, with an index of 0 */
  uint64_t communicator;
  uint32_t size;
  uint32_t reached;
  uint32_t steps_after;
  uint32_t passes_after;
  struct {
    uint32_t call;
    uint32_t what;
  } latest[6];
};

#define SLIP_WORDS (sizeof(struct slips) / 8)

struct header {
  shared_u64 magic; /* written last */
  uint32_t version;
  uint32_t detail;
  uint64_t pid; /* in the writer's own namespace */
  uint64_t pid_namespace;
  uint64_t net_namespace;
  uint64_t start_ticks;
  uint64_t opened_ns; /* CLOCK_BOOTTIME */
  shared_u32 identity_generation; /* odd while the fields down to `rendezvous` are being rewritten */
  uint32_t identity_source;
  int32_t rank;
  int32_t world_size;
  char rendezvous[248];

  shared_u64 records;     /* claimed in the log, ever */
  shared_u64 tickets;     /* handed to operations, ever */
  shared_u64 transitions; /* changes that neither of those two shows */
  shared_u64 operations;
  shared_u64 steps;       /* optimizer steps */
  shared_u64 collections; /* garbage collections, and their time */
  shared_u64 collection_ns;
  shared_u32 communicators; /* numbers handed out, ever */
  shared_u32 communicators_lost;
  shared_u32 joins;   /* group creations entered, ever */
  shared_u32 joining; /* threads now creating a group */
  shared_u32 calling; /* threads now inside a call to NCCL */
  shared_u32 ending;
  struct occupancy occupancy[2]; /* by enum clock */
  char exception[NAME_BYTES];
  char joining_with[256]; /* the group being created or first used: FIRST:STRIDE:COUNT of global ranks, with commas */
  shared_u32 departure;
  shared_u32 notes;
  shared_u64 plans; /* written to the next, ever */
  shared_u64 plan_log[RING_PLANS][PLAN_WORDS];
  uint32_t log_records; /* a power of two; read only in version 2 */
  shared_u32 training_tid;   /* the thread that makes the steps, in the writer's own namespace; 0 if unknown */
  shared_u64 training_ident; /* the same thread, as pthread_self() and Python give it */
  shared_u32 lost_worker;        /* the pid of the latest DataLoader's worker to die, or 0 */
  shared_u32 lost_worker_status; /* signed: its exit status, or minus its signal */
  shared_u64 worker_lost_after;  /* `operations` at that time */
  shared_u64 slips[SLIP_WORDS];
  shared_u64 dispatches; /* uneven all-to-alls, but for those that send tokens back */
  shared_u64 tokens;     /* that they brought this rank */
  char spare[112];

  char environment[4096]; /* NAME=value, each ended by a zero byte */
};

struct communicator {
  shared_u32 number; /* unique in this ring, and this slot's index modulo the table's size; 0 while it is set up */
  shared_u32 flags;
  uint64_t id; /* equal on all members */
  uint32_t rank;
  uint32_t size;
  uint32_t clock;
  shared_u32 named;
  shared_u64 calls;        /* collectives, in program order */
  shared_u64 call_hash;
  shared_u64 settled_call; /* the highest call known to have completed */
  shared_u64 submitted;    /* collectives, in execution order */
  shared_u64 started;      /* the highest, as is `completed` */
  shared_u64 completed;
  shared_u64 timed;        /* operations of any kind that finished with trusted timing, and without */
  shared_u64 untimed;
  shared_u64 bytes;
  struct occupancy occupancy;
  char name[NAME_BYTES];
  shared_u64 witness; /* the writer's own, as is the next: the ticket << 8 | channel of a start that later ones must follow */
  shared_u64 witness_ns;
  shared_u64 skipped_busy_ns; /* the writer's own, as is the next: an estimate for the steps that were not timed */
  shared_u64 resumed_busy_ns; /* the busy time when timing last resumed */
  char spare[32];
};

/* What was asked for. */
struct signature {
  uint32_t communicator;
  int32_t peer; /* a collective's root, or the other end; -1 for none or any */
  uint64_t bytes;
  uint8_t function;
  uint8_t dtype;
  uint8_t flags;
  uint8_t kind; /* in an unfinished operation, only RECORD_BACKGROUND or 0 */
  uint32_t step;
};

/* An unfinished operation. `check` covers the ticket and the fields after it, down to `submitted_ns`. */
struct operation {
  shared_u64 state; /* ticket << 8 | phase */
  uint64_t check;
  struct signature signature;
  uint64_t call;
  uint64_t sequence; /* a collective's execution, or the count for this peer and direction */
  uint64_t submitted_ns;
  shared_u64 start_ns;
  shared_u64 end_ns;
  uint32_t channels;
  union {
    shared_u32 channels_started;
    shared_u32 awaited; /* in an asynchronous operation, which has no channels: the script is waiting for it */
  };
  shared_u32 channels_stopped;
  shared_u32 occupying; /* it counts as running; for a deferred operation, the rank is waiting for it */
};

/* Sends to, and receives from, one member. */
struct peer {
  shared_u64 key; /* communicator << 32 | peer */
  shared_u64 submitted[2]; /* by enum direction */
  shared_u64 started[2];
};

/* Network steps on one channel, to or from one member. */
struct link {
  shared_u64 key; /* communicator << 32 | direction << 31 | channel << 24 | peer */
  shared_u64 expected;
  shared_u64 posted; /* offered to the GPU, or a receive posted */
  shared_u64 moved;  /* accepted by the network, or arrived */
  shared_u64 done;
  shared_u64 bytes;
  shared_u64 peer_wait; /* 1 while a send is ready and the receiver is not */
  shared_u64 wire_ns;   /* time with a send in flight, up to `wire_since_ns` */
  shared_u64 wire_since_ns;
  shared_u64 flushed; /* receives handed to the GPU */
};

/* A call or a finished operation. `check` covers the record's index and every other field, so a record that is
 * half written, or left from an earlier lap, is never mistaken for this one.
 * A background thread's finished operation has a kind of its own, and no part in the rank's totals.
 * An overlap has only `start_ns` and `end_ns`, by the host's clock: between them the rank waited for no operation.
 * Where only some steps are timed, a finished operation's totals hold an estimate for the others. It is followed by an
 * excerpt: the same operation by a clock, totals and a step count from which those steps are cut out. */
struct record {
  uint64_t check;
  struct signature signature;
  uint64_t call;
  uint64_t sequence;     /* in a call: the communicator's hash after it */
  uint64_t submitted_ns; /* CLOCK_MONOTONIC */
  uint64_t start_ns;     /* the communicator's clock, as are the next three */
  uint64_t end_ns;
  uint64_t busy_ns;      /* the communicator's, cumulative */
  uint64_t idle_ns;      /* the rank's, cumulative */
  uint64_t total_bytes;  /* the communicator's, cumulative */
};

#define RECORD_WORDS (sizeof(struct record) / 8)
#define OPERATION_CHECKED_WORDS 6

struct ring {
  struct header header;
  struct communicator communicators[RING_COMMUNICATORS];
  struct operation operations[RING_OPERATIONS];
  struct peer peers[RING_PEERS];
  struct link links[RING_LINKS];
  shared_u64 log[RING_RECORDS][RECORD_WORDS];
};

#define RING_BYTES(records) (offsetof(struct ring, log) + (records) * sizeof(struct record))

_Static_assert(sizeof(struct header) == 8192, "header");
_Static_assert(offsetof(struct header, records) == 320, "header");
_Static_assert(offsetof(struct header, plans) == 776, "header");
_Static_assert(sizeof(struct plan) == 48, "plan");
_Static_assert(sizeof(struct communicator) == 256, "communicator");
_Static_assert(sizeof(struct signature) == 24, "signature");
_Static_assert(sizeof(struct operation) == 96, "operation");
_Static_assert(sizeof(struct peer) == 40, "peer");
_Static_assert(sizeof(struct link) == 80, "link");
_Static_assert(sizeof(struct record) == 96, "record");

#endif
