// Packing the chosen lanes of a vector together. Needs simd/floats.inl.
//
// append_lanes(to, lanes, bits) writes the lanes whose bit is set to the front of `to`, in order,
// and returns their number. It may write a whole vector.

#if ATOM_FAST_VECTOR_BYTES == 32

struct LaneOrders {
  std::uint8_t of[256][8];
};

constexpr LaneOrders make_lane_orders() {
  LaneOrders orders{};
  for (int bits = 0; bits < 256; ++bits) {
    for (int lane = 0, count = 0; lane < 8; ++lane) {
      if (bits >> lane & 1) orders.of[bits][count++] = lane;
    }
  }
  return orders;
}

constexpr LaneOrders kLaneOrders = make_lane_orders();

template <typename Value, typename Vector>
inline std::size_t append_lanes(Value* to, Vector lanes, unsigned bits) {
  const __m128i order = _mm_cvtsi64_si128(load_lanes<std::int64_t>(kLaneOrders.of[bits]));
  store_lanes(to, _mm256_permutevar8x32_ps(__m256(lanes), _mm256_cvtepu8_epi32(order)));
  return __builtin_popcount(bits);
}

#else

template <typename Value, typename Vector>
inline std::size_t append_lanes(Value* to, Vector lanes, unsigned bits) {
  std::size_t count = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    to[count] = lanes[lane];
    count += bits >> lane & 1;
  }
  return count;
}

#endif
