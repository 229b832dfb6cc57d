#include "reduction.h"

#include <string.h>

size_t element_bytes(enum element_type type) {
    static const size_t BYTES[ELEMENT_TYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return BYTES[type];
}

struct reduction reduction_of(enum operation operation, enum element_type type, uint64_t scalar,
                              bool scalar_is_address) {
    struct reduction reduction = {operation, type, scalar_is_address ? 0 : scalar};
    if (scalar_is_address) memcpy(&reduction.scalar, (const void *)scalar, element_bytes(type));
    return reduction;
}

union single {
    float value;
    uint32_t bits;
};

static float from_bits(uint32_t bits) { return (union single){.bits = bits}.value; }
static uint32_t to_bits(float value) { return (union single){value}.bits; }

/* Drops the low bits, rounding a tie to even. */
static uint32_t round_off(uint32_t bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static float from_bfloat16(uint16_t bits) { return from_bits((uint32_t)bits << 16); }
static uint16_t to_bfloat16(float value) { return value != value ? 0x7fff : (uint16_t)round_off(to_bits(value), 16); }

static float from_float16(uint16_t bits) {
    uint32_t sign = (bits & 0x8000u) << 16, magnitude = (bits & 0x7fffu) << 13;
    if ((bits & 0x7c00) == 0x7c00) return from_bits(sign | 0x7f800000 | magnitude);
    return from_bits(sign | magnitude) * 0x1p112f;
}

static uint16_t to_float16(float value) {
    uint32_t sign = to_bits(value) >> 16 & 0x8000;
    float magnitude = __builtin_fabsf(value);
    if (value != value) return 0x7fff;
    if (magnitude >= 65520) return (uint16_t)(sign | 0x7c00);
    /* Floats just above one half are as far apart as subnormal halves. */
    if (magnitude < 0x1p-14f) return (uint16_t)(sign | (to_bits(magnitude + 0.5f) - to_bits(0.5f)));
    return (uint16_t)(sign | round_off(to_bits(magnitude * 0x1p-112f), 13));
}

#define SAME(value) (value)

#define DEFINE_FOR_FLOATS(name, stored, computed, load, store) \
    static void name(const struct reduction *how, stored *totals, const stored *input, size_t count, bool is_first) { \
        stored factor; \
        memcpy(&factor, &how->scalar, sizeof factor); \
        for (size_t i = 0; i < count; i++) { \
            computed term = load(input[i]); \
            if (how->operation == SCALED_SUM) term = load(store(term * load(factor))); \
            if (!is_first) { \
                computed total = load(totals[i]); \
                if (how->operation == MIN_OR_MAX) \
                    term = term != term || (how->scalar & 1 ? total > term : total < term) ? total : term; \
                else \
                    term = how->operation == PRODUCT ? total * term : total + term; \
            } \
            totals[i] = store(term); \
        } \
    }

#define DEFINE_FOR_INTEGERS(name, stored, with_sign) \
    static void name(const struct reduction *how, stored *totals, const stored *input, size_t count, bool is_first, \
                     bool is_last) { \
        stored scalar = (stored)how->scalar; \
        int64_t divisor = (int64_t)(how->scalar / 2); \
        for (size_t i = 0; i < count; i++) { \
            stored term = how->operation == SCALED_SUM ? input[i] * scalar : input[i]; \
            if (!is_first && how->operation == MIN_OR_MAX) \
                term = (totals[i] ^ scalar) < (term ^ scalar) ? totals[i] : term; \
            else if (!is_first) \
                term = how->operation == PRODUCT ? totals[i] * term : totals[i] + term; \
            if (is_last && how->operation == DIVIDED_SUM) \
                term = scalar & 1 ? (stored)((with_sign)term / divisor) : (stored)(term / (uint64_t)divisor); \
            totals[i] = term; \
        } \
    }

DEFINE_FOR_FLOATS(reduce_float16, uint16_t, float, from_float16, to_float16)
DEFINE_FOR_FLOATS(reduce_bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)
DEFINE_FOR_FLOATS(reduce_float32, float, float, SAME, SAME)
DEFINE_FOR_FLOATS(reduce_float64, double, double, SAME, SAME)
DEFINE_FOR_INTEGERS(reduce_int8, uint8_t, int8_t)
DEFINE_FOR_INTEGERS(reduce_int32, uint32_t, int32_t)
DEFINE_FOR_INTEGERS(reduce_int64, uint64_t, int64_t)

static void add_floats(float *sums, const float *terms, size_t count) {
    for (size_t i = 0; i < count; i++) sums[i] += terms[i];
}

void reduce(const struct reduction *how, char *totals, const char *input, size_t bytes, bool is_first, bool is_last) {
    size_t count = bytes / element_bytes(how->type);
    void *to = totals;
    const void *from = input;
    switch (how->type) {
    case INT8:
    case UINT8: return reduce_int8(how, to, from, count, is_first, is_last);
    case INT32:
    case UINT32: return reduce_int32(how, to, from, count, is_first, is_last);
    case INT64:
    case UINT64: return reduce_int64(how, to, from, count, is_first, is_last);
    case FLOAT16: return reduce_float16(how, to, from, count, is_first);
    case BFLOAT16: return reduce_bfloat16(how, to, from, count, is_first);
    case FLOAT64: return reduce_float64(how, to, from, count, is_first);
    default: /* Benchmarks of bandwidth add float32, so that has a loop with no branches. */
        if (how->operation == SUM && !is_first) return add_floats(to, from, count);
        return reduce_float32(how, to, from, count, is_first);
    }
}
