// What a run has overwritten in one argument, so that a failure can leave that as it was.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <valarray>
#include <vector>

namespace msd {

// It puts back no element that it was not told of: another thread may be writing to those.
// So it keeps the parts one by one. Once they amount to an eighth of the array, it takes a
// snapshot of all of it, and from then on only marks which elements are overwritten.
class Journal {
 public:
  // Starts afresh, for a contiguous array.
  void begin(void *data, int64_t count, int64_t item_size) {
    data_ = static_cast<char *>(data);
    count_ = count;
    item_size_ = item_size;
    has_snapshot_ = false;
    is_complete_ = count == 0;
    parts_.clear();
    contents_.clear();
  }

  // Notes that `count` elements are about to be overwritten.
  void save(int64_t first, int64_t count) {
    if (is_complete_ || count <= 0) return;
    if (!has_snapshot_ && count < count_ && is_beyond_an_eighth(count)) take_snapshot();
    if (has_snapshot_) {
      std::fill_n(marks() + first, count, true);
    } else {
      contents_.insert(contents_.end(), element(first), element(first + count));
      parts_.push_back({first, count});
    }
    is_complete_ = count == count_;
  }

  void roll_back() const {
    for (int64_t at = 0; has_snapshot_ && at < count_; at++) {
      if (marks_[at]) std::memcpy(element(at), &snapshot_[at * item_size_], item_size_);
    }
    size_t end = 0;
    for (const Part &part : parts_) end += part.count * item_size_;
    for (auto part = parts_.rbegin(); part != parts_.rend(); ++part) {
      end -= part->count * item_size_;
      std::memcpy(element(part->first), &contents_[end], part->count * item_size_);
    }
  }

  const char *data() const { return data_; }
  int64_t item_size() const { return item_size_; }

  // Whether every element has been noted, so that it need be told no more.
  bool is_complete() const { return is_complete_; }

  // Unless null, a flag for each element. To set one is to `save` that element.
  bool *marks() { return has_snapshot_ ? &marks_[0] : nullptr; }

  size_t held_bytes() const {
    const size_t for_parts = contents_.capacity() + parts_.capacity() * sizeof(Part);
    return for_parts + snapshot_.capacity() + marks_.size();
  }

 private:
  struct Part {
    int64_t first, count;
  };

  char *element(int64_t at) const { return data_ + at * item_size_; }

  bool is_beyond_an_eighth(int64_t more) const {
    const int64_t taken = contents_.size() + (parts_.size() + 1) * sizeof(Part);
    return taken + more * item_size_ >= count_ * item_size_ / 8;
  }

  void take_snapshot() {
    snapshot_.assign(element(0), element(count_));
    marks_.resize(count_, false);
    has_snapshot_ = true;
  }

  char *data_ = nullptr;
  int64_t count_ = 0, item_size_ = 0;
  bool has_snapshot_ = false, is_complete_ = true;
  std::vector<Part> parts_;
  std::vector<char> contents_, snapshot_;
  std::valarray<bool> marks_;
};

inline void roll_back(const std::vector<Journal> &journals) {
  for (const Journal &journal : journals) journal.roll_back();
}

// What a run has used is kept for the next, unless it has grown beyond this.
constexpr size_t kMaxIdleBytes = 32 << 20;

template <typename Holder>
size_t held_bytes(const std::vector<Holder> &holders) {
  size_t bytes = 0;
  for (const Holder &holder : holders) bytes += holder.held_bytes();
  return bytes;
}

}  // namespace msd
