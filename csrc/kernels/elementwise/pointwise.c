/* The interpreter of pointwise programs: each instruction is one vectorised step over a tile. */
#include "kernels/common/common.h"
#include "kernels/elementwise/pointwise_steps.h"
#include "kernels/elementwise/pointwise_tiles.h"

static inline const char *interpret(const Code *code, char *const *slots, int64_t rows,
                                    int64_t columns) {
  const Instruction *end = code->instructions + code->header->instruction_count;
  for (const Instruction *next = code->instructions; next < end; next++) {
    const char *error = steps_by_domain[next->domain][next->operation](
        slots[next->result], slots[next->arguments[0]], slots[next->arguments[1]],
        slots[next->arguments[2]], next->per_row ? rows : rows * columns, columns);
    if (error) return error;
  }
  return NULL;
}

/* Tensors of any strides, with at least one axis. */
static int pointwise(void *state, MsdCall *call) {
  return compute_in_tiles(call, interpret, ((const Header *)call->params)->block, NULL);
}

/* Kept out of line, so that a program that needs no scratch does not set up this frame. */
__attribute__((noinline)) static const char *interpret_one_block(const MsdCall *call,
                                                                 int64_t count) {
  const Code code = code_of(call);
  _Alignas(64) char scratch[SCRATCH_BYTES];
  char *slots[MAX_SLOTS];
  for (int32_t index = 0; index < code.tensor_count; index++) {
    slots[index] = tensor_at(call, index)->data;
  }
  prepare_slots(&code, slots, scratch, bytes_in_slot(code.header, code.header->block), count);
  return interpret(&code, slots, 1, count);
}

/* For a program of one instruction, whose slots are all tensors. */
MSD_INLINE const char *interpret_one_step(const MsdCall *call, const Instruction *only,
                                          int64_t count) {
  const int64_t *arguments = only->arguments;
  return steps_by_domain[only->domain][only->operation](
      call->outputs[0].data, call->inputs[arguments[0]].data, call->inputs[arguments[1]].data,
      call->inputs[arguments[2]].data, count, count);
}

/* Gapless tensors of one axis. Where they fit one block there is nothing to work out. */
static int pointwise_flat(void *state, MsdCall *call) {
  const Code code = code_of(call);
  const int64_t count = call->outputs[0].shape[0];
  if (count > code.header->block) return pointwise(state, call);
  const char *error = code.header->instruction_count == 1 && code.header->literal_count == 0
                          ? interpret_one_step(call, code.instructions, count)
                          : interpret_one_block(call, count);
  return error ? fail(call, error) : MSD_OK;
}

/* The block of a program that reduces rows, which a tile must hold whole. */
static int64_t block_for_rows(const MsdCall *call) {
  const int64_t columns = call->inputs[0].shape[call->inputs[0].ndim - 1];
  return max_i64(((const Header *)call->params)->block, round_up(columns, 16));
}

static int64_t pointwise_rows_workspace(void *state, const MsdCall *call) {
  const Header *header = (const Header *)call->params;
  const int64_t block = block_for_rows(call);
  if (block == header->block) return 0;
  return call->threads->count * header->slot_count * bytes_in_slot(header, block);
}

/* A program that reduces the last axis. A per-row input is broadcast along that axis, and a
 * per-row output has size 1 there. */
static int pointwise_rows(void *state, MsdCall *call) {
  const int64_t block = block_for_rows(call);
  const int fits_stack = block == ((const Header *)call->params)->block;
  return compute_in_tiles(call, interpret, block, fits_stack ? NULL : call->workspace);
}

MSD_KERNELS(MSD_KERNEL(pointwise, NULL), MSD_KERNEL(pointwise_flat, NULL),
            MSD_KERNEL(pointwise_rows, pointwise_rows_workspace))
