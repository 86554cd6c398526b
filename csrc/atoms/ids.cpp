#include "atoms/ids.h"

#include "atoms/kernels.h"
#include "atoms/utf8.h"

namespace atom_fast::atoms {
namespace {

// New bytes for each run of the segmenter. They and their cuts stay in the L2 cache.
constexpr std::size_t kStageBytes = 4 * kBlockBytes - 1024;

}  // namespace

void Ids::move_to(std::size_t new_capacity) {
  Column<Id> moved(new_capacity);
  std::copy_n(values.data(), count, moved.data());
  values = std::move(moved);
  capacity = new_capacity;
}

void IdStream::Output::put(Id id) {
  if (ids) {
    *ids++ = id;
  } else {
    ++*count;
  }
}

// The size is guessed from the text so far. Taking room() and shrinking it would be simpler, but
// malloc then maps new pages for every call, and their faults cost more than the work.
template <typename Read>
Ids IdStream::encode_pieces(const Settings& settings, std::size_t length, const Read& read) {
  IdStream stream(settings);
  Ids ids;
  std::size_t at = 0;
  do {
    const std::size_t size = std::min(length - at, kStageBytes);
    const Text piece = read(at, size);
    stream.stage(piece.bytes, piece.size);
    const bool has_more = (at += size) < length;
    if (!has_more) stream.stage_document_end();
    stream.cut();
    const std::size_t needed = ids.count + 1 + stream.staged_ + stream.cuts_.count + kIdSlack;
    if (needed > ids.capacity) {
      // The margin also bounds the number of moves, as no text has over two ids a byte.
      ids.move_to(has_more ? 1.04 * needed / at * length : needed);
    }
    Output output{ids.values.data() + ids.count, nullptr};
    stream.drain(has_more, output);
    ids.count = output.ids - ids.values.data();
  } while (at < length);
  if (ids.capacity > ids.count + ids.count / 8 + 2 * kIdSlack) ids.move_to(ids.count);
  return ids;
}

Ids IdStream::encode(const Settings& settings, Text text) {
  return encode_pieces(settings, text.size, [&](std::size_t at, std::size_t size) {
    return Text{text.bytes + at, size};
  });
}

template <typename Point>
Ids IdStream::encode_points(const Settings& settings, const Point* points, std::size_t count) {
  const Column<std::uint8_t> buffer(std::min(count, kStageBytes) * kLongestUtf8<Point>);
  return encode_pieces(settings, count, [&](std::size_t at, std::size_t size) {
    return to_utf8(points + at, size, buffer.data());
  });
}

template Ids IdStream::encode_points(const Settings&, const std::uint8_t*, std::size_t);
template Ids IdStream::encode_points(const Settings&, const std::uint16_t*, std::size_t);
template Ids IdStream::encode_points(const Settings&, const std::uint32_t*, std::size_t);

std::size_t IdStream::write(const std::vector<Text>& texts, bool finish, Id* out) {
  Output output{out, nullptr};
  feed(texts, finish, output);
  return output.ids - out;
}

void IdStream::count(const std::vector<Text>& texts, bool finish, std::int64_t* counts) {
  std::fill_n(counts, texts.size(), 0);
  Output output{nullptr, counts};
  feed(texts, finish, output);
}

void IdStream::feed(const std::vector<Text>& texts, bool finish, Output& output) {
  if (texts.empty()) return;
  for (const Text& text : texts) {
    for (std::size_t at = 0;;) {
      if (staged_ - cursor_.seen >= kStageBytes) {
        cut();
        drain(true, output);
      }
      if (at == text.size) break;
      const std::size_t size = std::min(text.size - at, kStageBytes - (staged_ - cursor_.seen));
      stage(text.bytes + at, size);
      at += size;
    }
    if (finish || &text != &texts.back()) stage_document_end();
  }
  cut();
  drain(!finish, output);
}

void IdStream::stage(const std::uint8_t* bytes, std::size_t size) {
  const std::size_t needed = staged_ + size + kIdSlack;
  // The spare bytes take a newline or a short pending span without a second allocation.
  if (stage_.size() < needed) stage_.resize(needed + 256);
  std::copy_n(bytes, size, stage_.data() + staged_);
  staged_ += size;
}

void IdStream::stage_document_end() {
  const std::uint8_t newline = '\n';
  stage(&newline, 1);
  document_ends_.push_back(staged_);
}

void IdStream::cut() {
  cuts_.count = 0;
  segment(settings_, {stage_.data(), staged_}, false, cursor_, cuts_);
}

void IdStream::drain(bool ends_in_document, Output& output) {
  const std::int64_t* ends = cuts_.ends.data();
  std::size_t first = 0;
  for (const std::int64_t document_end : document_ends_) {
    const std::size_t last = std::find(ends + first, ends + cuts_.count, document_end) - ends;
    put_spans(first, last + 1, output);
    close_document(last, output);
    first = last + 1;
  }
  document_ends_.clear();
  if (ends_in_document) put_spans(first, cuts_.count, output);
  if (output.ids) active_kernels().count_markers(cuts_, markers_);

  // A span that never ends is never moved, which keeps the time linear.
  if (const std::size_t done = cursor_.start) {
    std::memmove(stage_.data(), stage_.data() + done, staged_ -= done);
    cursor_.seen -= done;
    cursor_.start = 0;
  }
}

void IdStream::put_spans(std::size_t first, std::size_t last, Output& output) {
  if (!is_open_) output.put(kBosId);
  is_open_ = true;
  if (first == last) return;
  const std::size_t ids = cuts_.start_of(last) - cuts_.start_of(first) + (last - first);
  if (output.ids) {
    active_kernels().write_ids(stage_.data(), cuts_, first, last, output.ids);
    output.ids += ids;
  } else {
    *output.count += ids;
  }
}

// Takes back the added newline and its marker. Any bytes before it are the span of a flush.
void IdStream::close_document(std::size_t last_span, Output& output) {
  if (output.ids) {
    output.ids -= 2;
  } else {
    *output.count -= 2;
  }
  const bool flushed = cuts_.start_of(last_span + 1) - cuts_.start_of(last_span) > 1;
  cuts_.codes[last_span] = flushed ? kEos : kNoBoundary;
  if (flushed) output.put(marker_of(kEos));
  output.put(kEosId);
  if (output.count) ++output.count;
  is_open_ = false;
}

}  // namespace atom_fast::atoms
