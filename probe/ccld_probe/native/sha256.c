/* SHA-256, by FIPS 180-4. The library may depend on nothing but libc, and hashes one short text in its life. */
#include <stdio.h>
#include <string.h>

#include "probe.h"

#define ROUNDS 64
#define BLOCK_BYTES 64

/* The first 32 bits of the fraction of a prime's square or cube root, which is how the standard defines its constants. */
static uint32_t root_fraction(uint32_t prime, int degree) {
  unsigned __int128 scaled = (unsigned __int128)prime << (32 * degree);
  uint64_t root = 0;
  for (uint64_t bit = UINT64_C(1) << 35; bit; bit >>= 1) {
    unsigned __int128 power = 1;
    for (int i = 0; i < degree; i++) power *= root | bit;
    if (power <= scaled) root |= bit;
  }
  return (uint32_t)root;
}

static uint32_t prime_after(uint32_t number) {
  uint32_t divisor;
  do
    for (number++, divisor = 2; number % divisor;) divisor++;
  while (divisor < number);
  return number;
}

static uint32_t rotated(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

/* `schedule` begins with the block's 16 words. */
static void add_block(uint32_t state[8], uint32_t schedule[ROUNDS], const uint32_t constants[ROUNDS]) {
  for (int i = 16; i < ROUNDS; i++) {
    uint32_t far = schedule[i - 15], near = schedule[i - 2];
    schedule[i] = schedule[i - 16] + (rotated(far, 7) ^ rotated(far, 18) ^ far >> 3) + schedule[i - 7] +
                  (rotated(near, 17) ^ rotated(near, 19) ^ near >> 10);
  }
  uint32_t work[8];
  memcpy(work, state, sizeof work);
  for (int i = 0; i < ROUNDS; i++) {
    uint32_t a = work[0], e = work[4];
    uint32_t choice = (e & work[5]) ^ (~e & work[6]), majority = (a & work[1]) ^ (a & work[2]) ^ (work[1] & work[2]);
    uint32_t sum = work[7] + (rotated(e, 6) ^ rotated(e, 11) ^ rotated(e, 25)) + choice + constants[i] + schedule[i];
    memmove(work + 1, work, 7 * sizeof *work);
    work[4] += sum;
    work[0] = sum + (rotated(a, 2) ^ rotated(a, 13) ^ rotated(a, 22)) + majority;
  }
  for (int i = 0; i < 8; i++) state[i] += work[i];
}

void sha256_hex(const char *text, char hex[SHA256_HEX_BYTES]) {
  uint32_t state[8], constants[ROUNDS], prime = 1;
  for (int i = 0; i < ROUNDS; i++) {
    prime = prime_after(prime);
    constants[i] = root_fraction(prime, 3);
    if (i < 8) state[i] = root_fraction(prime, 2);
  }
  /* The text is followed by one set bit, zeros, and its length in bits as the last 8 bytes of a block. */
  uint64_t length = strlen(text), padded = ((length + 8) / BLOCK_BYTES + 1) * BLOCK_BYTES;
  for (uint64_t at = 0; at < padded;) {
    uint32_t schedule[ROUNDS] = {0};
    for (int i = 0; i < BLOCK_BYTES; i++, at++) {
      uint8_t byte = at < length ? (uint8_t)text[at] : at == length ? 0x80 : 0;
      if (at >= padded - 8) byte = (uint8_t)(8 * length >> 8 * (padded - 1 - at));
      schedule[i / 4] = schedule[i / 4] << 8 | byte;
    }
    add_block(state, schedule, constants);
  }
  for (int i = 0; i < 8; i++) snprintf(hex + 8 * i, 9, "%08x", state[i]);
}
