/* A CUDA stream: a thread that runs tasks in order. Any thread may call these. Python calls the exported ones. */
#pragma once

#include "api.h"

struct stream;

/* Those from TASK_COPY on are launches, and those from TASK_KERNEL on make the GPU busy. */
enum task_kind { TASK_WAIT, TASK_TIMESTAMP, TASK_COPY, TASK_HOST_CALL, TASK_KERNEL, TASK_SLEEP, TASK_NCCL_KERNEL };

EXPORTED struct stream *stream_create(void);

/* The stream that a cudaStream_t names. The null, legacy and per-thread handles all name one default stream. */
struct stream *stream_of(struct stream *handle);

/* Queued tasks still run. Positions stay valid, as an event may outlive the stream that it was recorded on. */
EXPORTED void stream_destroy(struct stream *stream);

/* Queues run(copy), where copy is a copy of the argument taken now. */
void stream_enqueue(struct stream *stream, enum task_kind kind, void (*run)(void *), const void *argument,
                    size_t argument_bytes);

/* Blocks while the stream has as many unfinished launches as `streams_limit_launches` allows: by default, never. */
void stream_wait_for_room(struct stream *stream);
EXPORTED void streams_limit_launches(unsigned count);

/* The position that the stream reaches when everything queued so far is done. */
EXPORTED uint64_t stream_end(struct stream *stream);

void stream_wait(struct stream *stream, uint64_t position);
EXPORTED bool stream_reaches(struct stream *stream, uint64_t position, double timeout_s);
void streams_wait_for_all(void);

/* For a task: when a GPU would have begun it. That leaves out how late the stream's thread woke. */
int64_t task_start_ns(void);

/* A TASK_SLEEP, whose argument is its nanoseconds as an int64_t. */
void sleep_task(void *argument);
