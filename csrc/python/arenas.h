// The arenas of one Function.
#pragma once

#include <memory>
#include <vector>

#include "python/api.h"
#include "runtime/block.h"

namespace msd {

// An arena is a capsule that owns a Block. Runs and array views hold references to it, so it is
// idle exactly when the pool holds the only one. With no GIL that count cannot be read exactly, so
// each lease has a capsule of its own, and the Block's owners are counted instead.
class ArenaPool {
 public:
  struct Lease {
    Ref owner;  // empty where the memory cannot be had
    Block *block = nullptr;
  };

  Lease lease(int64_t bytes);
  // Stops handing out an arena, which then lives as long as its views.
  void disown(const Block *block);
  // Call once a run: lets go of arenas that recent runs have had little use for.
  void age();
  int64_t held_bytes() const;

 private:
  struct Entry {
    std::shared_ptr<Block> block;
    Ref capsule;  // only with a GIL
    uint64_t last_needed;

    bool is_idle() const;
    Lease lease() const;
  };

  void forget(const Block *block);

  mutable Lock lock_;
  std::vector<Entry> entries_;
  uint64_t runs_ = 0;
};

}  // namespace msd
