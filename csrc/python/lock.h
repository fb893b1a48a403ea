// What stands in for the GIL on a free-threaded Python. With a GIL, it all compiles to nothing.
#pragma once

#include <Python.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>

namespace msd {

#ifdef Py_GIL_DISABLED

constexpr bool kHasGil = false;

// Guards a few instructions, which must run no Python code, and so free no Python object.
//
// Unlike a critical section, it is not let go of when its holder waits. Unlike a PyMutex, it is
// never handed to a thread that is paused, so a fork does not find it held. TSan can see it, too.
class Lock {
 public:
  void lock() {
    while (is_held_.exchange(true, std::memory_order_acquire)) wait();
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  static constexpr int kSpins = 1000;

  [[gnu::noinline]] void wait() const {
    for (int spin = 0; spin < kSpins; spin++) {
      if (!is_held_.load(std::memory_order_relaxed)) return;
    }
    // The holder may be waiting for a collection of garbage, and that for this thread to detach.
    PyThreadState *released = PyEval_SaveThread();
    std::this_thread::yield();
    PyEval_RestoreThread(released);
  }

  std::atomic<bool> is_held_{false};
};

// Whether the caller's reference is sure to be the only one.
inline bool is_sole_reference(PyObject *object) {
  return PyUnstable_Object_IsUniquelyReferenced(object);
}

// A new reference to a dict's item, or null. Another thread may be changing the dict.
inline PyObject *find_item(PyObject *dict, PyObject *key) {
  PyObject *found;
  PyDict_GetItemRef(dict, key, &found);
  return found;
}

#else

constexpr bool kHasGil = true;

struct Lock {
  void lock() {}
  void unlock() {}
};

inline bool is_sole_reference(PyObject *object) { return Py_REFCNT(object) == 1; }

inline PyObject *find_item(PyObject *dict, PyObject *key) {
  return Py_XNewRef(PyDict_GetItemWithError(dict, key));
}

#endif

using Locked = std::lock_guard<Lock>;

// Keeps what one call has finished with, for the next.
template <typename Item>
class Spare {
 public:
  Spare() = default;
  Spare(Spare &&other) noexcept : item_(std::move(other.item_)) {}

  // Null where there is none.
  std::unique_ptr<Item> take() {
    const Locked locked(lock_);
    return std::move(item_);
  }

  void keep(std::unique_ptr<Item> item) {
    const Locked locked(lock_);
    item_.swap(item);
  }

 private:
  Lock lock_;
  std::unique_ptr<Item> item_;
};

}  // namespace msd
