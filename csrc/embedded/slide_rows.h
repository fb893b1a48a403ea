/* Makes room for a band of rows in a buffer that holds only the latest rows of an image. */
#include <stdint.h>
#include <string.h>

/* Moves the `kept` bytes that follow the first `dropped` to the start. It is not memmove, which in
 * the C libraries of microcontrollers goes byte by byte. */
static void slide_rows(uint8_t *rows, int32_t dropped, int32_t kept) {
  const uint8_t *from = rows + dropped;
  for (const uint8_t *const end = rows + kept / 16 * 16; rows != end; rows += 16, from += 16) {
    uint32_t a, b, c, d;
    memcpy(&a, from, 4);
    memcpy(&b, from + 4, 4);
    memcpy(&c, from + 8, 4);
    memcpy(&d, from + 12, 4);
    memcpy(rows, &a, 4);
    memcpy(rows + 4, &b, 4);
    memcpy(rows + 8, &c, 4);
    memcpy(rows + 12, &d, 4);
  }
  for (int32_t i = 0; i < kept % 16; i++) rows[i] = from[i];
}
