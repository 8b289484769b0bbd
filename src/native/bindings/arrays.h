// NumPy arrays at the boundary.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <span>

#include "cpu.h"

namespace umbel {

namespace nb = nanobind;

using InputRows = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
template <class T>
using InputVector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Array = nb::ndarray<nb::numpy, float, nb::ndim<2>>;

inline Rows view(const InputRows& x) {
  require(x.shape(0) == 0 || x.shape(1) <= 1 || x.stride(1) == 1, "each row must be contiguous");
  return {const_cast<float*>(x.data()), Index(x.shape(0)), Index(x.shape(1)), x.stride(0)};
}

template <class T>
std::span<const T> view(const InputVector<T>& x) {
  return {x.data(), x.shape(0)};
}

// A new array, whose numbers are yet to be written.
inline Array blank(Index count, Index width) {
  auto buffer = std::make_unique<Buffer>(count * width);
  float* const data = buffer->data();
  nb::capsule owner(buffer.release(), [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  return Array(data, {size_t(count), size_t(width)}, owner);
}

// Makes a new array and lets `write` fill it, without the GIL.
template <class Write>
Array produce(Index count, Index width, Write write) {
  Array array = blank(count, width);
  const Rows out{array.data(), count, width, width};
  {
    nb::gil_scoped_release release;
    write(out);
  }
  return array;
}

}  // namespace umbel
