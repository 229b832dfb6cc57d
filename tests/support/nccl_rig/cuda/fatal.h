/* A stand-in that cannot go on stops the rank. Returning an error would look like the hang that a test is after. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#define FATAL(format, ...) (fprintf(stderr, "CUDA stand-in: " format "\n", ##__VA_ARGS__), abort())

static inline void *allocate_or_die(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory) FATAL("no memory for %zu bytes", bytes);
    return memory;
}
