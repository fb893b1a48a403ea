/* Kernels that show what the executor does, some by misbehaving. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "ms_dispatch/kernel.h"

#ifndef CLAIMED_VERSION
#define CLAIMED_VERSION MSD_ABI_VERSION
#endif
#ifndef CLAIMED_SIZE
#define CLAIMED_SIZE sizeof(MsdKernel)
#endif

static int64_t *result_of(const MsdCall *call) { return call->outputs[0].data; }

/* Outputs its params. */
static int echo(void *state, MsdCall *call) {
  memcpy(result_of(call), call->params, call->param_count * sizeof(int64_t));
  return MSD_OK;
}

/* Outputs the address of its input. */
static int locate(void *state, MsdCall *call) {
  *result_of(call) = (int64_t)(intptr_t)call->inputs[0].data;
  return MSD_OK;
}

/* Fails if its input is not zero. */
static int fail_if(void *state, MsdCall *call) {
  *result_of(call) = *(const int64_t *)call->inputs[0].data;
  call->error = *result_of(call) ? "it was told to" : NULL;
  return call->error ? MSD_FAILED : MSD_OK;
}

static int64_t hundred_bytes(void *state, const MsdCall *call) { return 100; }

/* Zeroes the byte params[1] of its output, or of its workspace if params[0] is set. */
static int poke(void *state, MsdCall *call) {
  char *target = call->params[0] ? call->workspace : call->outputs[0].data;
  target[call->params[1]] = 0;
  return MSD_OK;
}

static void note_thread(void *context, int64_t item, int32_t thread) {
  const MsdCall *call = context;
  const struct timespec nap = {0, call->params[0]};
  if (nap.tv_nsec) nanosleep(&nap, NULL);
  result_of(call)[item] = thread;
}

/* Outputs the thread that ran each item. An item sleeps for params[0] nanoseconds. */
static int share(void *state, MsdCall *call) {
  call->threads->parallel_for(call->threads->pool, call->outputs[0].shape[0], note_thread, call);
  return MSD_OK;
}

static void multiply(void *context, int64_t item, int32_t thread) {
  const MsdCall *call = context;
  const float *factors = call->inputs[0].data;
  note_thread(context, item, thread);
  const float product = factors[0] * factors[1];
  uint32_t bits;
  memcpy(&bits, &product, sizeof bits);
  result_of(call)[item] = (int64_t)thread << 32 | bits;
}

/* As `share`, with the thread above the bits of the product of the input's two floats. */
static int share_product(void *state, MsdCall *call) {
  call->threads->parallel_for(call->threads->pool, call->outputs[0].shape[0], multiply, call);
  return MSD_OK;
}

static int64_t live_states;

/* The state is the sum of the attributes: of their numbers, and of their strings' lengths. */
static int create_sum(const MsdAttribute *attributes, int32_t count, void **state) {
  double sum = 0;
  for (const MsdAttribute *each = attributes; each < attributes + count; each++) {
    for (int64_t i = 0; i < each->count; i++) {
      if (each->kind == MSD_INTS) sum += (double)((const int64_t *)each->values)[i];
      if (each->kind == MSD_FLOATS) sum += ((const double *)each->values)[i];
      if (each->kind == MSD_STRING) sum += 1;
    }
  }
  if (sum < 0) return MSD_FAILED;
  *state = memcpy(malloc(sizeof sum), &sum, sizeof sum);
  live_states++;
  return MSD_OK;
}

static void destroy_sum(void *state) {
  free(state);
  live_states--;
}

/* Outputs its state, and how many states exist. */
static int stateful(void *state, MsdCall *call) {
  result_of(call)[0] = (int64_t)*(double *)state;
  result_of(call)[1] = live_states;
  return MSD_OK;
}

#define PROBE(function) \
  .abi_version = CLAIMED_VERSION, .size = CLAIMED_SIZE, .name = #function, .run = function

static const MsdKernel kernels[] = {
    {PROBE(echo), .op = "probe::Echo", .precision = "int64", .priority = 3, .first_opset = 7},
    {PROBE(locate), .op = "probe::Locate"},
    {PROBE(fail_if), .op = "probe::FailIf"},
    {PROBE(poke), .op = "probe::Poke", .workspace = hundred_bytes},
    {PROBE(share), .op = "probe::Share"},
    {PROBE(share_product), .op = "probe::ShareProduct"},
    {PROBE(stateful), .op = "probe::Stateful", .create = create_sum, .destroy = destroy_sum},
};

const MsdKernel *msd_plugin_kernels(int32_t *count) {
  *count = sizeof kernels / sizeof *kernels;
  return kernels;
}
