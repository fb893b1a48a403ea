// An open-addressing map from two words to a pointer: the hot table of registries and ops.
#ifndef MSD_REGISTRY_FLAT_MAP_H
#define MSD_REGISTRY_FLAT_MAP_H

#include <cstddef>
#include <cstdint>
#include <memory>

namespace msd {

struct Key {
  uint64_t first;
  uint64_t second;

  bool operator==(const Key &other) const { return first == other.first && second == other.second; }
};

// Folds one more word into a hash. The high bits of the result depend on every bit of both.
inline uint64_t mix(uint64_t hash, uint64_t word) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  return ((hash << 23 | hash >> 41) ^ word) * kGoldenRatio;
}

// Owns neither its values nor a lock. A null value marks a free slot.
class FlatMap {
 public:
  void *find(Key key) const { return size_ ? slots_[position(key)].value : nullptr; }

  void set(Key key, void *value) {
    if (2 * (size_ + 1) > capacity()) grow();
    Slot &slot = slots_[position(key)];
    size_ += slot.value == nullptr;
    slot = {key, value};
  }

  void erase(Key key) {
    if (!find(key)) return;
    // Later entries of the run move back over the hole, so that no probe stops short of them.
    size_t hole = position(key);
    for (size_t next = (hole + 1) & mask_; slots_[next].value; next = (next + 1) & mask_) {
      const size_t displacement = (next - home(slots_[next].key)) & mask_;
      if (displacement >= ((next - hole) & mask_)) {
        slots_[hole] = slots_[next];
        hole = next;
      }
    }
    slots_[hole] = {};
    size_--;
  }

  void clear() { *this = FlatMap(); }

  size_t size() const { return size_; }

 private:
  struct Slot {
    Key key;
    void *value;
  };

  size_t capacity() const { return slots_ ? mask_ + 1 : 0; }

  size_t home(Key key) const { return mix(key.second, key.first) >> shift_; }

  // The slot that holds `key`, or the free one where it would go.
  size_t position(Key key) const {
    size_t index = home(key);
    while (slots_[index].value && !(slots_[index].key == key)) index = (index + 1) & mask_;
    return index;
  }

  void grow() {
    constexpr size_t kFirstCapacity = 8;
    const size_t old_capacity = capacity();
    const size_t new_capacity = old_capacity ? 2 * old_capacity : kFirstCapacity;
    auto other = std::make_unique<Slot[]>(new_capacity);
    slots_.swap(other);
    mask_ = new_capacity - 1;
    shift_ = __builtin_clzll(mask_);
    for (size_t index = 0; index < old_capacity; index++) {
      if (other[index].value) slots_[position(other[index].key)] = other[index];
    }
  }

  std::unique_ptr<Slot[]> slots_;
  size_t mask_ = 0;
  size_t size_ = 0;
  int shift_ = 0;
};

}  // namespace msd

#endif
