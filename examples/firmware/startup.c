/* Starts a C program on QEMU's Cortex-M4 or Cortex-M55 board, with stdio through semihosting. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xE000ED88)

extern char stack_top[], bss_start[], bss_end[];
void initialise_monitor_handles(void);
int main(void);

void reset(void) {
  COPROCESSOR_ACCESS |= 0xFu << 20; /* switches the FPU and Helium on */
  __asm__ volatile("dsb\n isb");
  memset(bss_start, 0, (size_t)(bss_end - bss_start));
  initialise_monitor_handles();
  const int status = main();
  fflush(stdout);
  _Exit(status);
}

static void fault(void) { _Exit(99); }

typedef struct Vectors {
  char *stack;
  void (*handlers[6])(void);
} Vectors;

__attribute__((section(".vectors"), used)) static const Vectors vectors = {
    stack_top, {reset, fault, fault, fault, fault, fault}};
