// What a run has overwritten in its arguments, so that a failure can leave them as they were.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

namespace msd {

class Journal {
 public:
  // An argument that may be overwritten.
  struct Array {
    void *data;
    int64_t bytes;
    // What the journal has taken for it so far.
    int64_t saved = 0;

    bool is_saved() const { return saved >= bytes; }
  };

  // Once the parts amount to an eighth of an array, all of it is saved, and nothing more.
  void save(Array &array, void *start, int64_t bytes) {
    if (array.is_saved()) return;
    const int64_t saved = array.saved + bytes + static_cast<int64_t>(sizeof(Entry));
    if (saved < array.bytes / 8) {
      add(start, bytes);
      array.saved = saved;
    } else {
      add(array.data, array.bytes);
      array.saved = array.bytes;
    }
  }

  void roll_back() const {
    size_t end = 0;
    for (const Entry &entry : entries_) end += entry.bytes;
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
      end -= entry->bytes;
      if (entry->bytes > 0) std::memcpy(entry->start, &contents_[end], entry->bytes);
    }
  }

  void clear() {
    entries_.clear();
    contents_.clear();
  }

  size_t held_bytes() const { return contents_.capacity() + entries_.capacity() * sizeof(Entry); }

 private:
  struct Entry {
    void *start;
    int64_t bytes;
  };

  void add(void *start, int64_t bytes) {
    const char *first = static_cast<char *>(start);
    contents_.insert(contents_.end(), first, first + bytes);
    entries_.push_back({start, bytes});
  }

  std::vector<Entry> entries_;
  std::vector<char> contents_;
};

}  // namespace msd
