#include "python/arenas.h"

#include <algorithm>

namespace msd {
namespace {

// An arena is needed by a run that fills this share of it, or by any run if it is small.
constexpr int64_t kMinShare = 6;
constexpr int64_t kSmallBytes = 4 << 20;
// It goes once this many runs have not needed it.
constexpr uint64_t kPatience = 16;

Ref capsule_of(std::unique_ptr<Block> block) {
  auto free_block = [](PyObject *capsule) {
    delete static_cast<Block *>(PyCapsule_GetPointer(capsule, nullptr));
  };
  Ref capsule = Ref::steal(PyCapsule_New(block.get(), nullptr, free_block));
  block.release();
  return capsule;
}

}  // namespace

ArenaPool::Lease ArenaPool::lease(int64_t bytes) {
  Entry *best = nullptr;
  const Block *outgrown = nullptr;
  for (Entry &entry : entries_) {
    if (entry.lease.owner.is_shared()) continue;
    const int64_t capacity = entry.lease.block->capacity();
    if (capacity < bytes) {
      if (!outgrown || capacity > outgrown->capacity()) outgrown = entry.lease.block;
    } else if (!best || capacity < best->lease.block->capacity()) {
      best = &entry;
    }
  }
  if (best) {
    const int64_t capacity = best->lease.block->capacity();
    if (capacity <= kSmallBytes || bytes >= capacity / kMinShare) best->last_needed = runs_;
    return best->lease;
  }
  disown(outgrown);
  std::unique_ptr<Block> block = Block::allocate(bytes);
  if (!block) return {};
  Block *const address = block.get();
  entries_.push_back({{capsule_of(std::move(block)), address}, runs_});
  return entries_.back().lease;
}

void ArenaPool::disown(const Block *block) {
  auto is_it = [&](const Entry &entry) { return entry.lease.block == block; };
  entries_.erase(std::remove_if(entries_.begin(), entries_.end(), is_it), entries_.end());
}

void ArenaPool::age() {
  runs_++;
  auto is_stale = [&](const Entry &entry) { return runs_ - entry.last_needed > kPatience; };
  entries_.erase(std::remove_if(entries_.begin(), entries_.end(), is_stale), entries_.end());
}

int64_t ArenaPool::held_bytes() const {
  int64_t total = 0;
  for (const Entry &entry : entries_) total += entry.lease.block->capacity();
  return total;
}

}  // namespace msd
