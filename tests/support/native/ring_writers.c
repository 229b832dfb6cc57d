/* Several threads write one ring as fast as they can. Every operation's size follows from its thread and turn, so a
 * reader can tell a record that mixes two writes. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "probe.h"

enum { THREADS = 4 };
static uint64_t turns;
static uint32_t shared_communicator;

static void *write_operations(void *argument) {
  uint64_t thread = (uintptr_t)argument;
  struct ring *ring = LOAD(the_ring);
  struct communicator *communicator = communicator_find(ring, shared_communicator);
  for (uint64_t turn = 1; turn <= turns; turn++) {
    struct signature signature = {.communicator = shared_communicator, .peer = (int32_t)thread,
                                  .bytes = turn * THREADS + thread, .function = FUNCTION_BROADCAST};
    uint64_t ticket = operation_submit(ring, communicator, signature, operation_call(ring, communicator, signature), 1);
    operation_start(ring, operation_find(ring, ticket), signature.bytes);
    operation_finish(ring, ticket, 2 * signature.bytes, 0);
  }
  return NULL;
}

int main(int count, char **arguments) {
  pthread_t threads[THREADS];
  struct ring *ring = ring_open(IDENTITY_TORCH, 0, 1, "test");
  if (count != 2 || !ring) return 1;
  turns = strtoull(arguments[1], NULL, 10);
  shared_communicator = communicator_open(ring, 7, 0, 1, CLOCK_OF_HOST, "shared");
  puts("ready");
  fflush(stdout);
  getchar();
  for (uintptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, write_operations, (void *)i);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  return 0;
}
