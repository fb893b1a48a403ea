#include "runtime/block.h"

#include <algorithm>

#include "runtime/frame.h"
#include "runtime/system.h"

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
  block->data_ = static_cast<char *>(system::allocate_aligned(kAlignment, block->capacity_));
  return block->data_ ? std::move(block) : nullptr;
}

bool Block::map(int64_t bytes) {
  const bool is_huge = bytes >= kHugePage;
  capacity_ = round_up(bytes, system::page_bytes());
  mapped_bytes_ = capacity_ + (is_huge ? kHugePage : 0);
  mapping_ = system::map_pages(mapped_bytes_);
  if (!mapping_) return false;
  data_ = static_cast<char *>(mapping_);
  if (is_huge) {
    const auto address = reinterpret_cast<intptr_t>(mapping_);
    data_ += round_up(address, kHugePage) - address;
    system::advise_huge_pages(data_, capacity_, true);
  }
  return true;
}

Block::~Block() {
  if (mapping_) {
    system::unmap_pages(mapping_, mapped_bytes_);
  } else {
    system::free_aligned(data_);
  }
}

void Block::keep_only(int64_t begin, int64_t end) {
  if (!mapping_) return;
  const int64_t page = system::page_bytes(), tail = round_up(end, page);
  system::advise_huge_pages(data_, capacity_, false);
  system::discard_pages(data_, begin / page * page);
  system::discard_pages(data_ + tail, capacity_ - tail);
}

}  // namespace msd
