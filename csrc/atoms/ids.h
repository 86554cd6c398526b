// The id stream atom-fractus-v1: BOS, each span's bytes and then its marker, EOS.
#pragma once

#include <vector>

#include "atoms/segmenter.h"

namespace atom_fast::atoms {

using Id = std::int16_t;
constexpr Id kBosId = 257;
constexpr Id kEosId = 258;
constexpr Id marker_of(Boundary code) { return kEosId + code; }

// How many spans had each code, from kWhitespace to kEos.
using MarkerCounts = std::array<std::int64_t, kEos>;

// The kernels read this many bytes past a span, and write this many ids past its marker.
constexpr std::size_t kIdSlack = 32;

struct Ids {
  Column<Id> values;
  std::size_t count = 0;
  std::size_t capacity = 0;

  void move_to(std::size_t new_capacity);
};

// Turns documents into ids. They are copied to a stage that fits the cache, each followed by a
// newline. That ends whatever span is pending and leaves no state behind, so one run of the vector
// segmenter serves many short documents, whose last bytes would otherwise all go a byte at a time.
class IdStream {
 public:
  explicit IdStream(const Settings& settings) : settings_(settings) {}

  // One whole document, in memory that is at most about an eighth larger than its ids.
  static Ids encode(const Settings& settings, Text text);

  // The same for the UTF-8 of code points, each 1, 2 or 4 bytes wide. May throw SurrogateError.
  template <typename Point>
  static Ids encode_points(const Settings& settings, const Point* points, std::size_t count);

  // The first text continues the open document, if there is one. Without `finish` the last text's
  // document stays open. `out` needs room(). Returns the number of ids.
  std::size_t write(const std::vector<Text>& texts, bool finish, Id* out);

  // Moves on as write() does, and only gives the number of ids for each text.
  void count(const std::vector<Text>& texts, bool finish, std::int64_t* counts);

  // At worst every byte is a span.
  std::size_t room(std::size_t text_bytes, std::size_t documents) const {
    return 2 * (pending() + text_bytes + documents) + kIdSlack;
  }

  bool is_open() const { return is_open_; }
  std::size_t pending() const { return staged_; }
  const MarkerCounts& markers() const { return markers_; }

 private:
  // Where the next ids go, or else the count of the document that they belong to.
  struct Output {
    Id* ids;
    std::int64_t* count;

    void put(Id id);
  };

  // read(at, size) gives the bytes for that stretch of the document's `length` units.
  template <typename Read>
  static Ids encode_pieces(const Settings& settings, std::size_t length, const Read& read);

  void feed(const std::vector<Text>& texts, bool finish, Output& output);
  void stage(const std::uint8_t* bytes, std::size_t size);
  void stage_document_end();
  void cut();
  void drain(bool ends_in_document, Output& output);
  void put_spans(std::size_t first, std::size_t last, Output& output);
  void close_document(std::size_t last_span, Output& output);

  Settings settings_;
  std::vector<std::uint8_t> stage_;  // Between calls it holds the pending bytes.
  std::size_t staged_ = 0;
  std::vector<std::int64_t> document_ends_;  // In the stage, each just past its added newline.
  Cursor cursor_;
  Cuts cuts_;
  bool is_open_ = false;
  MarkerCounts markers_{};
};

}  // namespace atom_fast::atoms
