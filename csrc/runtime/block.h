// The memory of one arena.
#pragma once

#include <cstdint>
#include <memory>

namespace msd {

class Block {
 public:
  // At least `bytes`, aligned for any kernel; or null where the system refuses.
  static std::unique_ptr<Block> allocate(int64_t bytes);
  Block(const Block &) = delete;
  ~Block();

  char *data() const { return data_; }
  int64_t capacity() const { return capacity_; }
  // Hands whole pages outside [begin, end) back to the system. Their contents are lost.
  void keep_only(int64_t begin, int64_t end);

 private:
  Block() = default;
  bool map(int64_t bytes);

  char *data_ = nullptr;
  int64_t capacity_ = 0;
  void *mapping_ = nullptr;
  int64_t mapped_bytes_ = 0;
};

}  // namespace msd
