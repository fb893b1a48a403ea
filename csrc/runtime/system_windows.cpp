#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

#include <new>

#include "runtime/system.h"

namespace msd::system {
namespace {

struct ThreadEntry {
  void *(*enter)(void *);
  void *argument;
};

DWORD WINAPI enter_thread(void *given) {
  const ThreadEntry entry = *static_cast<ThreadEntry *>(given);
  delete static_cast<ThreadEntry *>(given);
  entry.enter(entry.argument);
  return 0;
}

std::wstring from_utf8(const std::string &text) {
  const int bytes = static_cast<int>(text.size());
  std::wstring wide(text.size(), L'\0');
  wide.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), bytes, wide.data(), bytes));
  return wide;
}

std::string described(DWORD code) {
  switch (code) {
    case ERROR_MOD_NOT_FOUND:
      return "it, or a DLL that it needs, was not found";
    case ERROR_BAD_EXE_FORMAT:
      return "it is not a DLL for this processor";
    default:
      return "Windows error " + std::to_string(code);
  }
}

}  // namespace

int64_t page_bytes() {
  SYSTEM_INFO info;
  GetSystemInfo(&info);
  return info.dwPageSize;
}

void *map_pages(int64_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void unmap_pages(void *start, int64_t) { VirtualFree(start, 0, MEM_RELEASE); }

void discard_pages(void *start, int64_t bytes) {
  if (bytes == 0) return;
  VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE);
  // Unlocking pages that are not locked takes them out of the working set.
  VirtualUnlock(start, bytes);
}

// Large pages need a privilege that users do not have.
void advise_huge_pages(void *, int64_t, bool) {}

void *allocate_aligned(int64_t alignment, int64_t bytes) {
  return _aligned_malloc(bytes, alignment);
}

void free_aligned(void *data) { _aligned_free(data); }

bool start_thread(Thread *thread, void *(*enter)(void *), void *argument) {
  auto *entry = new (std::nothrow) ThreadEntry{enter, argument};
  const HANDLE handle = entry ? CreateThread(nullptr, 0, enter_thread, entry, 0, nullptr) : nullptr;
  if (!handle) delete entry;
  *thread = reinterpret_cast<Thread>(handle);
  return handle != nullptr;
}

// The shortest sleep lasts up to 16 ms, so this only gives up the rest of the thread's turn.
void nap() { Sleep(0); }

void sleep_forever() {
  for (;;) Sleep(INFINITE);
}

void after_fork(void (*)()) {}

void *open_library(const std::string &path, std::string *error) {
  // As for Python's own extensions, the DLLs that it needs may lie beside it.
  const DWORD search = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR;
  DWORD mode;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);  // or else a bad file opens a dialog
  const HMODULE library = LoadLibraryExW(from_utf8(path).c_str(), nullptr, search);
  if (!library) *error = described(GetLastError());
  SetThreadErrorMode(mode, nullptr);
  return library;
}

void *find_symbol(void *library, const char *name) {
  return reinterpret_cast<void *>(GetProcAddress(static_cast<HMODULE>(library), name));
}

}  // namespace msd::system
#endif
