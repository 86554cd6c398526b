// An atomizer's state from one call to the next. Not thread-safe: the bindings hold the lock.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "atoms/features.h"
#include "atoms/segmenter.h"

namespace atom_fast::atoms {

// What a call should work out for its packets, beyond where they end.
struct Request {
  enum Detail {
    kCountOnly,
    kContexts,  // Levels, and what it takes to compute any one row later.
    kFeatures,  // Levels, rows, and starts and ends as stream positions.
  };
  struct Rows {
    float* data;
    std::size_t count;
  };
  Detail detail;
  std::optional<Rows> out = std::nullopt;  // Where rows go, if not into fresh memory.
};

// The packets of one call.
struct Emitted {
  Settings settings;
  Cuts cuts;
  std::int64_t position = 0;         // Of the first packet.
  std::int64_t previous_length = 0;  // Of the packet before the first.
  // The packets' bytes if some were pending from earlier calls; else they start the call's input.
  std::vector<std::uint8_t> joined;
  Column<std::int64_t> starts;
  Column<std::uint8_t> levels;
  Column<Context> contexts;
  Column<float> features;

  Packets packets(Text text) const {
    return {text, cuts.ends.data(), cuts.codes.data(), cuts.count, position};
  }

  // Allocates the columns that the request will fill.
  void make_room_for(const Request& request);
};

// A call that throws leaves the stream as it was.
class Stream {
 public:
  Settings settings;
  std::int64_t position = 0;
  std::int64_t previous_length = 0;
  std::int64_t packet_count = 0;
  std::int64_t pending_start = 0;
  // Replaced and never overwritten, so that a tensor which views it stays a snapshot.
  std::shared_ptr<Context> context = std::make_shared<Context>();

  explicit Stream(const Settings& initial = {}) : settings(initial) {}

  const std::vector<std::uint8_t>& pending() const { return pending_; }
  std::size_t last_soft_cut() const { return cursor_.last_soft_cut; }
  void load_pending(Text bytes, std::size_t last_soft_cut);

  // Throws std::length_error if the request's `out` is too small.
  Emitted feed(Text input, bool reset, bool flush, const Request& request);

  // Emits `payload` as one packet. With no code, labels it as the segmenter would have, which for
  // a single byte under max_span 1 means running the segmenter, if `byte_ticks` allows.
  // Throws std::invalid_argument if the payload is empty or bytes are pending.
  Emitted emit_payload(Text payload, std::optional<Boundary> code, bool byte_ticks);

 private:
  // Computes what the request asks for. Once nothing more can fail, moves past the packets.
  void describe_and_pass(Text text, const Request& request, Emitted& emitted);

  std::vector<std::uint8_t> pending_;
  Cursor cursor_;  // Over pending_.
};

}  // namespace atom_fast::atoms
