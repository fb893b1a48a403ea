/* How a kernel tells the process what it is about to overwrite, so that this can be undone. */
#ifndef MSD_KERNELS_OVERWRITING_H
#define MSD_KERNELS_OVERWRITING_H

#include <stdint.h>

typedef struct MsdJournal MsdJournal;
struct MsdJournal {
  /* Notes a part of the array that starts at `array`. Gives one of the following. */
  int (*save)(MsdJournal *journal, void *array, void *start, int64_t bytes);
};

enum { MSD_SAVED_PART, MSD_SAVED_ALL, MSD_SAVED_NOTHING };
#define MSD_CANNOT_SAVE "there is no memory to note what is overwritten"

/* A kernel is given one as a tensor that holds its address. */
static inline MsdJournal *journal_at(const void *element) {
  return (MsdJournal *)(uintptr_t)*(const uint64_t *)element;
}

#endif
