/* A CUDA stream: a thread that runs tasks in order. Any thread may call these. Python calls the exported ones. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

struct stream;

EXPORTED struct stream *stream_create(void);

/* Queued tasks still run. Positions stay valid, as an event may outlive the stream that it was recorded on. */
EXPORTED void stream_destroy(struct stream *stream);

/* Queues run(copy), where copy is a copy of the argument taken now. */
void stream_enqueue(struct stream *stream, void (*run)(void *), const void *argument, size_t argument_bytes);

/* The position that the stream reaches when everything queued so far is done. */
EXPORTED uint64_t stream_end(struct stream *stream);

void stream_wait(struct stream *stream, uint64_t position);
EXPORTED bool stream_reaches(struct stream *stream, uint64_t position, double timeout_s);
