/* NCCL's words for an operation, in the ring's codes. */
#include <string.h>

#include "probe.h"

struct term {
  const char *name;
  uint8_t length, code, bytes;
};

#define TERM(name, code, bytes) {name, sizeof name - 1, code, bytes}

/* Each table has the commonest first, and ends with what any other name means. */
static const struct term FUNCTIONS[] = {
    TERM("AllReduce", FUNCTION_ALL_REDUCE, 0), TERM("AllGather", FUNCTION_ALL_GATHER, 0),
    TERM("ReduceScatter", FUNCTION_REDUCE_SCATTER, 0), TERM("Send", FUNCTION_SEND, 0), TERM("Recv", FUNCTION_RECV, 0),
    TERM("Broadcast", FUNCTION_BROADCAST, 0), TERM("Reduce", FUNCTION_REDUCE, 0),
    TERM("AlltoAll", FUNCTION_ALL_TO_ALL, 0), TERM("Gather", FUNCTION_GATHER, 0), TERM("Scatter", FUNCTION_SCATTER, 0),
    {NULL, 0, FUNCTION_OTHER, 0},
};

static const struct term DTYPES[] = {
    TERM("ncclFloat32", DTYPE_FLOAT32, 4), TERM("ncclBfloat16", DTYPE_BFLOAT16, 2), TERM("ncclInt8", DTYPE_INT8, 1),
    TERM("ncclFloat16", DTYPE_FLOAT16, 2), TERM("ncclInt64", DTYPE_INT64, 8), TERM("ncclInt32", DTYPE_INT32, 4),
    TERM("Unknown", DTYPE_UINT8, 1), /* NCCL has no name for it */
    TERM("ncclFloat64", DTYPE_FLOAT64, 8), TERM("ncclUint32", DTYPE_UINT32, 4), TERM("ncclUint64", DTYPE_UINT64, 8),
    TERM("ncclFloat8e4m3", DTYPE_FLOAT8_E4M3, 1), TERM("ncclFloat8e5m2", DTYPE_FLOAT8_E5M2, 1),
    {NULL, 0, DTYPE_OTHER, 1},
};

static const struct term *look_up(const struct term *term, const char *name) {
  size_t length = name ? strlen(name) : 0;
  while (term->name && (term->length != length || memcmp(term->name, name, length))) term++;
  return term;
}

struct signature nccl_signature(const struct communicator *communicator, const char *function, const char *dtype,
                                size_t count, int peer) {
  const struct term *element = look_up(DTYPES, dtype);
  struct signature signature = {.communicator = LOAD(communicator->number), .peer = -1, .bytes = count * element->bytes,
                                .function = look_up(FUNCTIONS, function)->code, .dtype = element->code};
  switch (signature.function) {
    case FUNCTION_ALL_GATHER: case FUNCTION_REDUCE_SCATTER: case FUNCTION_ALL_TO_ALL:
      signature.bytes *= PEEK(communicator->size); /* NCCL counts one rank's share, and the ring the whole buffer */
      break;
    case FUNCTION_ALL_REDUCE: case FUNCTION_OTHER:
      break;
    default:
      signature.peer = peer;
  }
  return signature;
}
