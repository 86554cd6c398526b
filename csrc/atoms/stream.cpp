#include "atoms/stream.h"

#include <stdexcept>
#include <string>
#include <utility>

namespace atom_fast::atoms {

void Emitted::make_room_for(const Request& request) {
  if (request.detail == Request::kCountOnly) return;
  levels = Column<std::uint8_t>(cuts.count);
  if (request.detail == Request::kContexts) {
    contexts = Column<Context>(cuts.count);
  } else {
    starts = Column<std::int64_t>(cuts.count);
    if (!request.out) features = Column<float>(cuts.count * kFeatureDim);
  }
}

void Stream::load_pending(Text bytes, std::size_t last_soft_cut) {
  pending_.assign(bytes.bytes, bytes.bytes + bytes.size);
  cursor_ = Cursor::holding(pending_.data(), 0, pending_.size());
  cursor_.last_soft_cut = last_soft_cut;
}

Emitted Stream::feed(Text input, bool reset, bool flush, const Request& request) {
  if (reset) {
    Stream fresh(settings);
    Emitted emitted = fresh.feed(input, false, flush, request);
    *this = std::move(fresh);
    return emitted;
  }
  // New bytes are appended in place: copying a long pending span for each call would be quadratic.
  const std::size_t carried = pending_.size();
  if (carried) {
    // Not insert(), in which GCC 13.2 sees an overflow that cannot happen.
    pending_.resize(carried + input.size);
    std::copy_n(input.bytes, input.size, pending_.data() + carried);
  }
  const Text text = carried ? Text{pending_.data(), pending_.size()} : input;
  Emitted emitted;
  emitted.position = carried ? pending_start : position;
  Cursor cursor = cursor_;
  std::vector<std::uint8_t> rest;
  try {
    segment(settings, text, flush, cursor, emitted.cuts);
    if (cursor.start || !carried) rest.assign(text.bytes + cursor.start, text.bytes + text.size);
    describe_and_pass(text, request, emitted);
  } catch (...) {
    pending_.resize(carried);
    throw;
  }
  if (cursor.start || !carried) emitted.joined = std::exchange(pending_, std::move(rest));
  if (text.size) pending_start = emitted.position + cursor.start;
  cursor.seen -= cursor.start;
  cursor.start = 0;
  cursor_ = cursor;
  return emitted;
}

Emitted Stream::emit_payload(Text payload, std::optional<Boundary> code, bool byte_ticks) {
  if (!payload.size) throw std::invalid_argument("payload is empty: a packet needs a byte");
  if (!pending_.empty()) {
    throw std::invalid_argument(
        "cannot emit a payload while " + std::to_string(pending_.size()) +
        " bytes are pending: flush them with encode_bytes(b'', reset=False), or reset()");
  }
  const Request request{Request::kContexts};
  if (!code && byte_ticks && settings.max_span == 1 && payload.size == 1) {
    return feed(payload, false, false, request);
  }
  Emitted emitted;
  emitted.position = position;
  emitted.cuts.push(payload.size, code.value_or(kLabelOf[false][payload.bytes[payload.size - 1]]));
  describe_and_pass(payload, request, emitted);
  return emitted;
}

void Stream::describe_and_pass(Text text, const Request& request, Emitted& emitted) {
  const std::size_t count = emitted.cuts.count;
  if (request.out && request.out->count < count) {
    throw std::length_error("out has " + std::to_string(request.out->count) +
                            " rows, but the data makes " + std::to_string(count) + " packets");
  }
  emitted.settings = settings;
  emitted.previous_length = previous_length;
  emitted.make_room_for(request);
  Memory memory{*context, previous_length};
  if (request.detail == Request::kFeatures) {
    float* rows = request.out ? request.out->data : emitted.features.data();
    write_features(settings, emitted.packets(text), memory, rows, emitted.levels.data());
  } else {
    follow_context(emitted.packets(text), memory, emitted.contexts.data(), emitted.levels.data());
  }
  if (!count) return;
  context = std::make_shared<Context>(memory.context);
  previous_length = memory.previous_length;
  position = emitted.position + emitted.cuts.ends[count - 1];
  packet_count += count;
  if (emitted.starts.data()) emitted.cuts.place_at(emitted.position, emitted.starts.data());
}

}  // namespace atom_fast::atoms
