/* Runs kernel calls that it reads from standard input, and writes back what they changed.
 *
 * A call is a list of int64 words: the kernel's name and ISA level, the buffers, the tensors
 * and the params. The answer is the status, then every buffer. Each buffer ends at a page that
 * cannot be touched, so that a kernel which reads or writes past one dies. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ms_dispatch/kernel.h"

#define X(family, source, level) extern const MsdKernel msd_##source##_##level[];
MSD_TABLES(X)
#undef X

typedef struct {
  const char *level;
  const MsdKernel *kernels;
} Table;

#define X(family, source, level) {#level, msd_##source##_##level},
static const Table tables[] = {MSD_TABLES(X)};
#undef X

typedef struct {
  char *mapping, *data;
  size_t mapped, size;
} Buffer;

typedef struct {
  int64_t shape[MSD_MAX_RANK], strides[MSD_MAX_RANK];
} Geometry;

static void read_bytes(void *to, size_t size) {
  if (fread(to, 1, size, stdin) != size) exit(0);
}

static int64_t read_word(void) {
  int64_t word;
  read_bytes(&word, sizeof word);
  return word;
}

static Buffer fenced_buffer(size_t size) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = (size + page - 1) / page * page;
  char *mapping =
      mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping + usable, page, PROT_NONE)) exit(2);
  return (Buffer){mapping, mapping + usable - size, usable + page, size};
}

static Buffer read_buffer(void) {
  const Buffer buffer = fenced_buffer((size_t)read_word());
  read_bytes(buffer.data, buffer.size);
  return buffer;
}

static const MsdKernel *find_kernel(const char *name, const char *level) {
  for (size_t i = 0; i < sizeof tables / sizeof *tables; i++) {
    if (strcmp(tables[i].level, level) != 0) continue;
    for (const MsdKernel *kernel = tables[i].kernels; kernel->name; kernel++) {
      if (strcmp(kernel->name, name) == 0) return kernel;
    }
  }
  return strcmp(level, "neon") == 0 ? NULL : find_kernel(name, "neon");
}

static MsdTensor read_tensor(const Buffer *buffers, Geometry *geometry) {
  MsdTensor tensor = {.device = {1, 0}, .shape = geometry->shape, .strides = geometry->strides};
  tensor.ndim = (int32_t)read_word();
  if (tensor.ndim < 0) return tensor;
  char *start = buffers[read_word()].data;
  tensor.data = start + read_word();
  tensor.dtype.code = (uint8_t)read_word();
  tensor.dtype.bits = (uint8_t)read_word();
  tensor.dtype.lanes = 1;
  read_bytes(geometry->shape, (size_t)tensor.ndim * sizeof(int64_t));
  read_bytes(geometry->strides, (size_t)tensor.ndim * sizeof(int64_t));
  return tensor;
}

static void in_turn(void *pool, int64_t items, MsdJob job, void *context) {
  (void)pool;
  for (int64_t item = 0; item < items; item++) job(context, item, 0);
}

static void serve_call(void) {
  char name[64], level[64];
  read_bytes(name, sizeof name);
  read_bytes(level, sizeof level);
  const MsdKernel *kernel = find_kernel(name, level);
  if (!kernel) exit(3);

  const int64_t buffer_count = read_word();
  Buffer buffers[buffer_count + 1];
  for (int64_t i = 0; i < buffer_count; i++) buffers[i] = read_buffer();

  const MsdThreads threads = {1, NULL, in_turn};
  MsdCall call = {.threads = &threads};
  call.input_count = (int32_t)read_word();
  call.output_count = (int32_t)read_word();
  const int32_t tensor_count = call.input_count + call.output_count;
  MsdTensor tensors[tensor_count + 1];
  Geometry geometries[tensor_count + 1];
  for (int32_t i = 0; i < tensor_count; i++) tensors[i] = read_tensor(buffers, &geometries[i]);
  call.inputs = tensors;
  call.outputs = tensors + call.input_count;

  const Buffer params = read_buffer();
  call.params = (const int64_t *)params.data;
  call.param_count = (int32_t)(params.size / sizeof(int64_t));

  const int64_t scratch = kernel->workspace ? kernel->workspace(NULL, &call) : 0;
  const Buffer workspace = fenced_buffer((size_t)(scratch + 63) / 64 * 64);
  memset(workspace.data, 0xFF, workspace.size);
  call.workspace = workspace.data;

  const int64_t status = kernel->run(NULL, &call);
  fwrite(&status, sizeof status, 1, stdout);
  for (int64_t i = 0; i < buffer_count; i++) {
    fwrite(buffers[i].data, 1, buffers[i].size, stdout);
    munmap(buffers[i].mapping, buffers[i].mapped);
  }
  fflush(stdout);
  munmap(params.mapping, params.mapped);
  munmap(workspace.mapping, workspace.mapped);
}

int main(void) {
  for (;;) serve_call();
}
