/* The arithmetic of NCCL's reductions. */
#pragma once

#include "api.h"

/* ncclDataType_t, less the 8-bit floats. NCCL reduces signed integers with the kernels for unsigned ones. */
enum element_type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, ELEMENT_TYPES };

/* ncclDevRedOp_t. An average is a SCALED_SUM of floats, or a DIVIDED_SUM of integers. */
enum operation { SUM, PRODUCT, MIN_OR_MAX, SCALED_SUM, DIVIDED_SUM, OPERATIONS };

struct reduction {
    enum operation operation;
    enum element_type type;
    /* For MIN_OR_MAX, the bits to flip before taking the lesser. For SCALED_SUM, the factor as an element. For
     * DIVIDED_SUM, twice the divisor, plus one if the elements are signed. */
    uint64_t scalar;
};

size_t element_bytes(enum element_type type);

struct reduction reduction_of(enum operation operation, enum element_type type, uint64_t scalar,
                              bool scalar_is_address);

/* Folds one rank's input into `totals`, which the first rank only writes. */
void reduce(const struct reduction *reduction, char *totals, const char *input, size_t bytes, bool is_first,
            bool is_last);
