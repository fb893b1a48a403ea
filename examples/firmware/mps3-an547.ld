/* QEMU's Cortex-M55 board. It starts from the vectors in ITCM, and loads .data straight into RAM. */
MEMORY {
  ITCM : ORIGIN = 0x00000000, LENGTH = 512K
  SRAM : ORIGIN = 0x01000000, LENGTH = 2M
  RAM : ORIGIN = 0x21000000, LENGTH = 4M
}
ENTRY(reset)
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) } > ITCM
  .ARM.exidx : { *(.ARM.exidx*) } > ITCM
  .rodata : { *(.rodata*) } > SRAM
  .data : { *(.data*) } > RAM
  .bss : { bss_start = .; *(.bss*) *(COMMON) . = ALIGN(8); bss_end = .; end = .; } > RAM
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
