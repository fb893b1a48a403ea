#include "runtime/block.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "runtime/frame.h"

namespace msd {
namespace {

// Larger blocks bypass malloc, which would keep them after they are freed.
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kSmallestMapping = INT64_MAX;
#else
constexpr int64_t kSmallestMapping = 128 << 10;
#endif
constexpr int64_t kHugePage = 2 << 20;

int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace

std::unique_ptr<Block> Block::allocate(int64_t bytes) {
  std::unique_ptr<Block> block(new Block);
  if (bytes >= kSmallestMapping) {
    // Pages cost nothing until they are touched, and the spare ones serve larger inputs.
    return block->map(bytes + bytes / 2) || block->map(bytes) ? std::move(block) : nullptr;
  }
  block->capacity_ = round_up(std::max<int64_t>(bytes, 1), kAlignment);
  block->data_ = static_cast<char *>(std::aligned_alloc(kAlignment, block->capacity_));
  return block->data_ ? std::move(block) : nullptr;
}

bool Block::map(int64_t bytes) {
  const bool is_huge = bytes >= kHugePage;
  capacity_ = round_up(bytes, sysconf(_SC_PAGESIZE));
  mapped_bytes_ = capacity_ + (is_huge ? kHugePage : 0);
  void *mapping =
      mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return false;
  mapping_ = mapping;
  data_ = static_cast<char *>(mapping);
  if (is_huge) {
    const auto address = reinterpret_cast<intptr_t>(mapping);
    data_ += round_up(address, kHugePage) - address;
#ifdef MADV_HUGEPAGE
    madvise(data_, capacity_, MADV_HUGEPAGE);
#endif
  }
  return true;
}

Block::~Block() {
  if (mapping_) {
    munmap(mapping_, mapped_bytes_);
  } else {
    std::free(data_);
  }
}

void Block::keep_only(int64_t begin, int64_t end) {
  if (!mapping_) return;
  const int64_t page = sysconf(_SC_PAGESIZE), tail = round_up(end, page);
#ifdef MADV_NOHUGEPAGE
  madvise(data_, capacity_, MADV_NOHUGEPAGE);
#endif
  madvise(data_, begin / page * page, MADV_DONTNEED);
  madvise(data_ + tail, capacity_ - tail, MADV_DONTNEED);
}

}  // namespace msd
