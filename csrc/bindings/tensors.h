// Reads and makes torch's tensors through DLPack's table of C functions. A call into torch from
// Python takes microseconds, which a model's many small operations cannot afford.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <new>
#include <stdexcept>

#include "invariance/kernels.h"

namespace atom_fast::bindings::tensors {

namespace py = pybind11;
using invariance::Tensor;
using simd::FloatType;

// The next three have the layouts of DLPack 1.
struct Described {
  void* data;
  std::int32_t device_type, device_id, dimensions;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct Managed {
  std::uint32_t major, minor;
  void* manager;
  void (*deleter)(Managed*);
  std::uint64_t flags;
  Described tensor;
};

struct Exchange {
  std::uint32_t major, minor;
  void *earlier, *allocate, *managed_from_python;
  int (*to_python)(Managed*, void** object);
  int (*describe)(void* object, Described*);
};

constexpr std::int32_t kCpu = 1;
constexpr std::uint8_t kFloat = 2, kBfloat = 4, kBool = 6;

inline const Exchange* exchange = nullptr;
inline PyTypeObject* tensor_class = nullptr;

inline void connect(const py::type& torch_tensor) {
  const auto table = torch_tensor.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
  if (table.get_pointer<Exchange>()->major != 1) throw std::runtime_error("unknown DLPack version");
  exchange = table.get_pointer<Exchange>();
  tensor_class = reinterpret_cast<PyTypeObject*>(torch_tensor.inc_ref().ptr());
}

// A tensor's memory, which this keeps alive.
struct Input : Tensor {
  explicit Input(py::handle given, bool may_be_boolean = false)
      : owner(py::reinterpret_borrow<py::object>(given)) {
    if (!tensor_class || !PyObject_TypeCheck(given.ptr(), tensor_class)) {
      throw py::type_error("invariant expected a tensor");
    }
    Described found = describe();
    const int last = found.dimensions - 1;
    if (found.device_type != kCpu) throw py::value_error("invariant needs tensors on the CPU");
    if (last < 0 || last > 3) throw py::value_error("invariant needs tensors of 1 to 4 dimensions");
    if (found.shape[last] > 1 && found.strides[last] != 1) {
      owner = owner.attr("contiguous")();
      found = describe();
    }
    is_boolean = may_be_boolean && found.type_code == kBool;
    if (!is_boolean && found.type_code != kBfloat &&
        (found.type_code != kFloat || found.type_bits > 32)) {
      throw py::type_error("invariant needs float32, bfloat16 or float16, not " +
                           std::string(py::str(given.attr("dtype"))));
    }
    type = found.type_code == kBfloat ? FloatType::kBfloat16
           : found.type_bits == 16    ? FloatType::kFloat16
                                      : FloatType::kFloat32;
    data = static_cast<char*>(found.data) + found.byte_offset;
    dimensions = found.dimensions;
    shape = {1, 1, 1, 1};
    strides = {};
    for (int from = 0, to = 3 - last; from <= last; ++from, ++to) {
      shape[to] = found.shape[from];
      if (to < 3 && shape[to] > 1) strides[to] = found.strides[from] * (found.type_bits / 8);
    }
    if (!data && rows() && width()) throw py::value_error("invariant needs tensors in memory");
  }

  py::object owner;
  int dimensions;
  bool is_boolean;

 private:
  Described describe() const {
    Described found;
    if (exchange->describe(owner.ptr(), &found)) throw py::error_already_set();
    return found;
  }
};

// A new contiguous tensor, with the last `dimensions` of the shape.
struct Output : Tensor {
  // With a `head_size`, torch sees [rows, positions, heads * size] as [rows, heads, positions,
  // size].
  Output(FloatType of, const std::array<std::size_t, 4>& sizes, int dimensions,
         std::size_t head_size = 0)
      : Tensor{nullptr, of, sizes, {}} {
    const std::int64_t bytes = simd::size_of(type);
    auto* const block = new (::operator new(sizeof(Block) + rows() * width() * bytes, kLine)) Block;
    data = reinterpret_cast<char*>(block + 1);
    for (std::int64_t at = 3, step = 1; at >= 0; step *= shape[at--]) {
      block->shape[at] = shape[at];
      block->strides[at] = step;
      if (at < 3) strides[at] = step * bytes;
    }
    if (const std::int64_t size = head_size) {
      block->shape = {block->shape[1], block->shape[3] / size, block->shape[2], size};
      block->strides = {block->strides[1], size, block->strides[2], 1};
      dimensions = 4;
    }
    const std::uint8_t code = type == FloatType::kBfloat16 ? kBfloat : kFloat, bits = 8 * bytes;
    block->managed = {1,
                      0,
                      block,
                      [](Managed* self) { ::operator delete(self->manager, kLine); },
                      0,
                      {data, kCpu, 0, dimensions, code, bits, 1, &block->shape[4 - dimensions],
                       &block->strides[4 - dimensions], 0}};
    void* made;
    if (exchange->to_python(&block->managed, &made)) throw py::error_already_set();
    owner = py::reinterpret_steal<py::object>(static_cast<PyObject*>(made));
  }

  py::object owner;

 private:
  static constexpr std::align_val_t kLine{64};
  struct alignas(64) Block {
    Managed managed;
    std::array<std::int64_t, 4> shape, strides;
  };
};

}  // namespace atom_fast::bindings::tensors
