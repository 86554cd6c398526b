// Hands memory to torch without linking against it. Of the ways to make a tensor from Python, a
// DLPack capsule is the cheapest, and its memory is freed without the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>
#include <type_traits>

namespace atom_fast::bindings {

// The layout that the DLPack protocol fixes for a capsule named "dltensor".
struct DlpackTensor {
  void* data;
  std::int32_t device_type, device_id;
  std::int32_t dimensions;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
  void* manager;
  void (*deleter)(DlpackTensor*);
};

// What a tensor keeps alive. `owner` must not hold Python objects.
template <typename Owner>
struct DlpackHolder {
  DlpackTensor tensor;
  std::int64_t shape[2], strides[2];
  Owner owner;
};

// A capsule for `rows` items at `data`, or for a matrix if `columns` is given.
template <typename Item, typename Owner>
pybind11::object to_dlpack(std::unique_ptr<DlpackHolder<Owner>> holder, Item* data,
                           std::int64_t rows, std::int64_t columns = 0) {
  using Holder = DlpackHolder<Owner>;
  constexpr std::int32_t kCpu = 1;
  constexpr std::uint8_t kTypeCode = std::is_floating_point_v<Item> ? 2 : !std::is_signed_v<Item>;
  holder->shape[0] = rows;
  holder->shape[1] = columns;
  holder->strides[0] = columns ? columns : 1;
  holder->strides[1] = 1;
  holder->tensor = {data,
                    kCpu,
                    0,
                    columns ? 2 : 1,
                    kTypeCode,
                    8 * sizeof(Item),
                    1,
                    holder->shape,
                    holder->strides,
                    0,
                    holder.get(),
                    [](DlpackTensor* tensor) { delete static_cast<Holder*>(tensor->manager); }};
  PyObject* capsule = PyCapsule_New(&holder->tensor, "dltensor", [](PyObject* self) {
    // Whoever takes the tensor over renames the capsule.
    if (!PyCapsule_IsValid(self, "dltensor")) return;
    auto* tensor = static_cast<DlpackTensor*>(PyCapsule_GetPointer(self, "dltensor"));
    tensor->deleter(tensor);
  });
  if (!capsule) throw pybind11::error_already_set();
  holder.release();
  return pybind11::reinterpret_steal<pybind11::object>(capsule);
}

// The same, for memory that `owner` points to.
template <typename Item, typename Owner>
pybind11::object to_dlpack(Owner owner, Item* data, std::int64_t rows, std::int64_t columns = 0) {
  std::unique_ptr<DlpackHolder<Owner>> holder(
      new DlpackHolder<Owner>{{}, {}, {}, std::move(owner)});
  return to_dlpack(std::move(holder), data, rows, columns);
}

}  // namespace atom_fast::bindings
