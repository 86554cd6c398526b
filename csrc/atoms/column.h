#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace atom_fast::atoms {

// An uninitialised array on a cache-line boundary. Unlike a std::vector's, its memory is not
// written twice, and large ones lie on huge pages.
template <typename T>
class Column {
 public:
  Column() = default;

  explicit Column(std::size_t count) {
    if (count > PTRDIFF_MAX / sizeof(T)) throw std::bad_alloc();
    const std::size_t bytes = count * sizeof(T);
    // Faulting in small pages costs several times the work that fills them.
    const bool huge = bytes >= kHugePage;
    const std::size_t alignment = huge ? kHugePage : 64;
    block_.reset(std::malloc(bytes + alignment));
    if (!block_) throw std::bad_alloc();
    const auto address = reinterpret_cast<std::uintptr_t>(block_.get());
    items_ = reinterpret_cast<T*>((address + alignment - 1) & ~(alignment - 1));
#ifdef MADV_HUGEPAGE
    if (huge) madvise(items_, bytes & ~(kHugePage - 1), MADV_HUGEPAGE);
#endif
  }

  T* data() const { return items_; }
  T& operator[](std::size_t index) const { return items_[index]; }

 private:
  static constexpr std::size_t kHugePage = std::size_t{2} << 20;
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };

  std::unique_ptr<void, Free> block_;
  T* items_ = nullptr;
};

}  // namespace atom_fast::atoms
