#include "python/arenas.h"

#include <algorithm>

namespace msd {
namespace {

// An arena is needed by a run that fills this share of it, or by any run if it is small.
constexpr int64_t kMinShare = 6;
constexpr int64_t kSmallBytes = 4 << 20;
// It goes once this many runs have not needed it.
constexpr uint64_t kPatience = 16;

Ref capsule_of(const std::shared_ptr<Block> &block) {
  auto let_go = [](PyObject *capsule) {
    delete static_cast<std::shared_ptr<Block> *>(PyCapsule_GetPointer(capsule, nullptr));
  };
  auto share = std::make_unique<std::shared_ptr<Block>>(block);
  Ref capsule = Ref::steal(PyCapsule_New(share.get(), nullptr, let_go));
  share.release();
  return capsule;
}

}  // namespace

inline bool ArenaPool::Entry::is_idle() const {
  if (kHasGil) return !capsule.is_shared();
  // Copying orders this thread after the last one that let go, which `use_count` alone does not.
  return block.use_count() == 1 && std::shared_ptr<Block>(block).use_count() == 2;
}

inline ArenaPool::Lease ArenaPool::Entry::lease() const {
  return {kHasGil ? capsule : capsule_of(block), block.get()};
}

ArenaPool::Lease ArenaPool::lease(int64_t bytes) {
  const Locked locked(lock_);
  Entry *best = nullptr;
  const Block *outgrown = nullptr;
  for (Entry &entry : entries_) {
    if (!entry.is_idle()) continue;
    const int64_t capacity = entry.block->capacity();
    if (capacity < bytes) {
      if (!outgrown || capacity > outgrown->capacity()) outgrown = entry.block.get();
    } else if (!best || capacity < best->block->capacity()) {
      best = &entry;
    }
  }
  if (best) {
    const int64_t capacity = best->block->capacity();
    if (capacity <= kSmallBytes || bytes >= capacity / kMinShare) best->last_needed = runs_;
    return best->lease();
  }
  forget(outgrown);
  const std::shared_ptr<Block> block = Block::allocate(bytes);
  if (!block) return {};
  entries_.push_back({block, kHasGil ? capsule_of(block) : Ref(), runs_});
  return entries_.back().lease();
}

void ArenaPool::disown(const Block *block) {
  const Locked locked(lock_);
  forget(block);
}

void ArenaPool::forget(const Block *block) {
  auto is_it = [&](const Entry &entry) { return entry.block.get() == block; };
  entries_.erase(std::remove_if(entries_.begin(), entries_.end(), is_it), entries_.end());
}

void ArenaPool::age() {
  const Locked locked(lock_);
  runs_++;
  auto is_stale = [&](const Entry &entry) { return runs_ - entry.last_needed > kPatience; };
  entries_.erase(std::remove_if(entries_.begin(), entries_.end(), is_stale), entries_.end());
}

int64_t ArenaPool::held_bytes() const {
  const Locked locked(lock_);
  int64_t total = 0;
  for (const Entry &entry : entries_) total += entry.block->capacity();
  return total;
}

}  // namespace msd
