/* The loop around a pointwise computation. It cuts the tensors, which all have one shape, into
 * tiles of a block's size, so that every intermediate result of a tile stays in the first cache.
 *
 * A tile is a piece of one row, or several whole rows where they are short. A tensor that is
 * gapless within a tile is used where it lies; any other is copied to or from its slot. */
#ifndef MSD_KERNELS_POINTWISE_TILES_H
#define MSD_KERNELS_POINTWISE_TILES_H

#include "kernels/common/common.h"
#include "kernels/elementwise/pointwise_program.h"
#include "simd/math64.h"

/* Slots are apart by this much more than a block, so that a vector may spill over a row's end. */
enum { SLOT_PADDING = 64 };

typedef struct {
  const Header *header;
  const Operand *operands;
  const Literal *literals;
  const Instruction *instructions;
  int32_t tensor_count;
} Code;

/* Computes a tile's outputs from its inputs, all gapless in their slots. Gives NULL or an error. */
typedef const char *Compute(const Code *code, char *const *slots, int64_t rows, int64_t columns);

/* The last two axes are the rows and columns of a plane, and the others count planes. */
typedef struct {
  const MsdCall *call;
  Code code;
  Compute *compute;
  int64_t rows, columns;
  int64_t tile_rows, tile_columns;
  int64_t tiles_down, tiles_across;
  int64_t tile_count, tiles_per_item;
  int64_t slot_bytes;
  char *workspace; /* NULL where the slots are on the stack */
  const char *error;
} Tiling;

/* One thread's view of one tensor. Its strides count bytes. */
typedef struct {
  char *plane;
  int64_t row_stride, column_stride, width;
  int per_row, is_gapless;
  /* What the slot of an input already holds, as a bias is the same for every tile. */
  const char *staged;
  int64_t staged_count;
} Cursor;

MSD_INLINE Code code_of(const MsdCall *call) {
  Code code = {.header = (const Header *)call->params,
               .tensor_count = call->input_count + call->output_count};
  code.operands = (const Operand *)(code.header + 1);
  code.literals = (const Literal *)(code.operands + code.tensor_count);
  code.instructions = (const Instruction *)(code.literals + code.header->literal_count);
  return code;
}

MSD_INLINE const MsdTensor *tensor_at(const MsdCall *call, int32_t index) {
  return index < call->input_count ? &call->inputs[index]
                                   : &call->outputs[index - call->input_count];
}

/* Writes whole vectors, and so up to one vector beyond `bytes`. */
MSD_INLINE void fill(char *to, uint64_t pattern, int64_t bytes) {
  const vd_bits vector = (vd_bits){0} + pattern;
  for (int64_t i = 0; i < bytes; i += VECTOR_BYTES) memcpy(to + i, &vector, VECTOR_BYTES);
}

MSD_INLINE uint64_t pattern_of(const char *element, int64_t width) {
  uint64_t bits = 0;
  memcpy(&bits, element, width);
  return width == 8 ? bits : bits * (UINT64_MAX / ((1ull << 8 * width % 64) - 1));
}

/* Points the slots after the tensors' into `scratch`, and fills the literals' with `count`. */
MSD_INLINE void prepare_slots(const Code *code, char **slots, char *scratch, int64_t slot_bytes,
                              int64_t count) {
  for (int64_t slot = code->tensor_count; slot < code->header->slot_count; slot++) {
    slots[slot] = scratch + slot * slot_bytes;
    if (slot - code->tensor_count < code->header->literal_count) {
      const Literal *literal = &code->literals[slot - code->tensor_count];
      fill(slots[slot], literal->pattern, count * literal->width);
    }
  }
}

MSD_INLINE void copy_run(char *to, const char *from, int64_t bytes, int64_t width) {
  if (width < 4) {
    memcpy(to, from, bytes);
    return;
  }
  int64_t i = 0;
  for (; i + VECTOR_BYTES <= bytes; i += VECTOR_BYTES) {
    vf_store((float *)(to + i), vf_load((const float *)(from + i)));
  }
  const int rest = (bytes - i) / 4;
  if (rest == 0) return;
  vf_store_partial((float *)(to + i), vf_load_partial((const float *)(from + i), rest), rest);
}

/* Copies a tile from the tensor to the slot or, for an output, back. `width` is a constant. */
MSD_INLINE void move_tile_of(const Cursor *cursor, char *tile, char *slot, int64_t rows,
                             int64_t columns, int is_output, int64_t width) {
  const int64_t stride = cursor->column_stride, row_stride = cursor->row_stride;
  for (int64_t row = 0; row < rows; row++, tile += row_stride, slot += columns * width) {
    if (stride == width) {
      copy_run(is_output ? tile : slot, is_output ? slot : tile, columns * width, width);
    } else if (is_output) {
      for (int64_t i = 0; i < columns; i++) memcpy(tile + i * stride, slot + i * width, width);
    } else if (width == 4 && stride == 8) { /* a part of complex numbers, and worth vectors */
      for (int64_t i = 0; i < columns; i++) memcpy(slot + i * 4, tile + i * 8, 4);
    } else if (stride == 0) {
      fill(slot, pattern_of(tile, width), columns * width);
    } else {
      for (int64_t i = 0; i < columns; i++) memcpy(slot + i * width, tile + i * stride, width);
    }
  }
}

static void move_tile(const Cursor *cursor, char *tile, char *slot, int64_t rows, int64_t columns,
                      int is_output) {
  switch (cursor->width) {
    case 1:
      move_tile_of(cursor, tile, slot, rows, columns, is_output, 1);
      break;
    case 2:
      move_tile_of(cursor, tile, slot, rows, columns, is_output, 2);
      break;
    case 4:
      move_tile_of(cursor, tile, slot, rows, columns, is_output, 4);
      break;
    default:
      move_tile_of(cursor, tile, slot, rows, columns, is_output, 8);
  }
}

MSD_INLINE char *plane_of(const MsdTensor *tensor, int64_t plane) {
  int64_t offset = 0;
  for (int32_t axis = tensor->ndim - 3; axis >= 0 && plane > 0; axis--) {
    offset += (axis > 0 ? plane % tensor->shape[axis] : plane) * tensor->strides[axis];
    if (axis > 0) plane /= tensor->shape[axis];
  }
  return (char *)tensor->data + offset * item_size(tensor);
}

MSD_INLINE Cursor cursor_of(const Tiling *tiling, int32_t index, int64_t plane) {
  const MsdTensor *tensor = tensor_at(tiling->call, index);
  const int64_t width = item_size(tensor), per_row = tiling->code.operands[index].per_row;
  const int64_t columns = per_row ? 1 : tiling->columns;
  const int64_t column_stride = tensor->strides[tensor->ndim - 1];
  const int64_t row_stride = tensor->ndim > 1 ? tensor->strides[tensor->ndim - 2] : 0;
  return (Cursor){.plane = plane_of(tensor, plane),
                  .row_stride = row_stride * width,
                  .column_stride = column_stride * width,
                  .width = width,
                  .per_row = per_row,
                  .is_gapless = (columns == 1 || column_stride == 1) &&
                                (tiling->tile_rows == 1 || row_stride == columns)};
}

MSD_INLINE const char *run_tile(const Tiling *tiling, Cursor *cursors, char **slots, char *scratch,
                                int64_t row, int64_t column) {
  const int32_t input_count = tiling->call->input_count;
  const int64_t rows = min_i64(tiling->tile_rows, tiling->rows - row);
  const int64_t columns = min_i64(tiling->tile_columns, tiling->columns - column);
  for (int32_t index = 0; index < tiling->code.tensor_count; index++) {
    Cursor *cursor = &cursors[index];
    char *tile = cursor->plane + row * cursor->row_stride + column * cursor->column_stride;
    slots[index] = cursor->is_gapless ? tile : scratch + index * tiling->slot_bytes;
    if (cursor->is_gapless || index >= input_count) continue;
    const int64_t length = cursor->per_row ? 1 : columns;
    if (cursor->staged == tile && cursor->staged_count >= rows * length) continue;
    move_tile(cursor, tile, slots[index], rows, length, 0);
    cursor->staged = tile;
    cursor->staged_count = rows * length;
  }
  const char *error = tiling->compute(&tiling->code, slots, rows, columns);
  for (int32_t index = input_count; index < tiling->code.tensor_count && !error; index++) {
    const Cursor *cursor = &cursors[index];
    if (cursor->is_gapless) continue;
    char *tile = cursor->plane + row * cursor->row_stride + column * cursor->column_stride;
    move_tile(cursor, tile, slots[index], rows, cursor->per_row ? 1 : columns, 1);
  }
  return error;
}

static void run_tiles(void *context, int64_t item, int32_t thread) {
  Tiling *tiling = context;
  _Alignas(64) char stack_scratch[SCRATCH_BYTES];
  Cursor cursors[MAX_SLOTS];
  char *slots[MAX_SLOTS];
  char *scratch = stack_scratch;
  if (tiling->workspace) {
    scratch = tiling->workspace + thread * tiling->code.header->slot_count * tiling->slot_bytes;
  }

  const int64_t first = item * tiling->tiles_per_item;
  int64_t plane = 0, down = 0, across = 0;
  if (first > 0) {
    across = first % tiling->tiles_across;
    down = first / tiling->tiles_across % tiling->tiles_down;
    plane = first / tiling->tiles_across / tiling->tiles_down;
  }
  for (int32_t index = 0; index < tiling->code.tensor_count; index++) {
    cursors[index] = cursor_of(tiling, index, plane);
  }
  prepare_slots(&tiling->code, slots, scratch, tiling->slot_bytes,
                tiling->tile_rows * max_i64(1, tiling->tile_columns));

  for (int64_t left = min_i64(tiling->tiles_per_item, tiling->tile_count - first);;) {
    const char *error = run_tile(tiling, cursors, slots, scratch, down * tiling->tile_rows,
                                 across * tiling->tile_columns);
    if (error) __atomic_store_n(&tiling->error, error, __ATOMIC_RELAXED);
    if (error || --left == 0) return;
    if (++across < tiling->tiles_across) continue;
    across = 0;
    if (++down < tiling->tiles_down) continue;
    down = 0;
    plane++;
    for (int32_t index = 0; index < tiling->code.tensor_count; index++) {
      cursors[index].plane = plane_of(tensor_at(tiling->call, index), plane);
    }
  }
}

/* As many short rows as fit a block, and if possible a number that fills whole vectors. */
MSD_INLINE int64_t rows_in_tile(int64_t rows, int64_t columns, int64_t block) {
  if (rows * max_i64(1, columns) <= block) return rows;
  if (2 * columns > block) return 1;
  const int64_t fitting = (uint32_t)block / (uint32_t)max_i64(1, columns);
  const int64_t multiple = LANES >> __builtin_ctzll(columns | LANES);
  return fitting >= multiple ? fitting & -multiple : fitting;
}

MSD_INLINE int64_t pieces(int64_t length, int64_t piece) {
  return length <= piece ? 1 : ceil_div(length, piece);
}

MSD_INLINE int64_t bytes_in_slot(const Header *header, int64_t block) {
  return block * header->widest + SLOT_PADDING;
}

static int compute_in_tiles(MsdCall *call, Compute *compute, int64_t block, char *workspace) {
  const MsdTensor *space = &call->outputs[0];
  Tiling tiling = {.call = call, .code = code_of(call), .compute = compute, .workspace = workspace};
  int64_t planes = 1;
  for (int32_t axis = 0; axis < space->ndim - 2; axis++) planes *= space->shape[axis];
  tiling.rows = space->ndim > 1 ? space->shape[space->ndim - 2] : 1;
  tiling.columns = call->inputs[0].shape[space->ndim - 1];
  if (planes * tiling.rows == 0) return MSD_OK;
  tiling.tile_rows = rows_in_tile(tiling.rows, tiling.columns, block);
  tiling.tile_columns = min_i64(tiling.columns, block);
  tiling.tiles_down = pieces(tiling.rows, tiling.tile_rows);
  tiling.tiles_across = pieces(tiling.columns, block);
  tiling.tile_count = tiling.tiles_per_item = planes * tiling.tiles_down * tiling.tiles_across;
  tiling.slot_bytes = bytes_in_slot(tiling.code.header, block);

  const int64_t work = planes * tiling.rows * tiling.columns * tiling.code.header->cost;
  const int64_t items = useful_items(call, work, 2);
  if (items == 1) {
    run_tiles(&tiling, 0, 0);
  } else {
    tiling.tiles_per_item = ceil_div(tiling.tile_count, items);
    for_each_item(call, ceil_div(tiling.tile_count, tiling.tiles_per_item), work, run_tiles,
                  &tiling);
  }
  return tiling.error ? fail(call, tiling.error) : MSD_OK;
}

#endif
