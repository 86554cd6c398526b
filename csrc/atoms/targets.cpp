#include "atoms/targets.h"

#include <stdexcept>
#include <string>

#include "simd/isa.h"

namespace atom_fast::atoms {
namespace {

// A table is refused only if it is past both.
constexpr double kMostValues = 1 << 27;
constexpr double kMostValuesPerByte = 256;

// The vector form reads and writes up to this many values past the width of a row.
constexpr std::size_t kOverrun = 8;

struct Rows {
  const std::uint8_t* text;
  std::uint64_t origin;
  const std::int64_t *starts, *lengths;
  std::size_t width;
  std::int64_t* out;

  const std::uint8_t* bytes(std::size_t row) const { return text + (starts[row] - origin); }
};

void write_plainly(const Rows rows, std::size_t first, std::size_t end) {
  for (std::size_t row = first; row < end; ++row) {
    std::int64_t* const out = rows.out + row * rows.width;
    std::fill_n(out, rows.width, kNoTarget);
    std::copy_n(rows.bytes(row), rows.lengths[row], out);
  }
}

// Does the same work for every row, since a branch on its length would be mispredicted. What it
// writes past a row is overwritten by the next.
#ifdef ATOM_FAST_X86
ATOM_FAST_BEGIN_AVX2
void write_avx2(const Rows rows, std::size_t end) {
  const __m256i padding = _mm256_set1_epi64x(kNoTarget);
  for (std::size_t row = 0; row < end; ++row) {
    const std::uint8_t* const bytes = rows.bytes(row);
    const __m256i length = _mm256_set1_epi64x(rows.lengths[row]);
    __m256i columns = _mm256_setr_epi64x(0, 1, 2, 3);
    for (std::size_t at = 0; at < rows.width; at += 4, columns += 4) {
      const __m256i values =
          _mm256_cvtepu8_epi64(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes + at)));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(rows.out + row * rows.width + at),
                          _mm256_blendv_epi8(padding, values, _mm256_cmpgt_epi64(length, columns)));
    }
  }
}
ATOM_FAST_END_TARGET
#endif

void write_rows(const Rows& rows, std::size_t count, std::size_t text_size) {
  std::size_t done = 0;
#ifdef ATOM_FAST_X86
  if (simd::active_isa() != simd::Isa::kBaseline) {
    // The last rows are too near the end of the text.
    while (done < count && rows.starts[done] - rows.origin + rows.width + kOverrun <= text_size) {
      ++done;
    }
    write_avx2(rows, done);
  }
#endif
  write_plainly(rows, done, count);
}

}  // namespace

Targets make_targets(Text text, const std::int64_t* starts, const std::int64_t* ends,
                     std::size_t count) {
  Targets targets{Column<std::int64_t>(count), {}, 0};
  std::int64_t* const lengths = targets.lengths.data();
  const std::uint64_t origin = count ? starts[0] : 0;
  std::uint64_t longest = 0;
  for (std::size_t row = 0; row < count; ++row) {
    const std::uint64_t start = starts[row] - origin, end = ends[row] - origin;
    if (start >= end || end > text.size) {
      throw std::invalid_argument("the starts and ends of this batch no longer fit its bytes");
    }
    lengths[row] = end - start;
    longest = std::max(longest, end - start);
  }
  if (double(count) * longest > std::max(kMostValues, kMostValuesPerByte * text.size)) {
    const std::int64_t start = starts[std::max_element(lengths, lengths + count) - lengths];
    throw std::length_error("the packet at position " + std::to_string(start) + " has " +
                            std::to_string(longest) + " bytes, and padding all " +
                            std::to_string(count) + " packets to that would take over 1 GiB");
  }
  targets.longest = longest;
  targets.payloads = Column<std::int64_t>(count * longest + kOverrun);
  write_rows({text.bytes, origin, starts, lengths, longest, targets.payloads.data()}, count,
             text.size);
  return targets;
}

}  // namespace atom_fast::atoms
