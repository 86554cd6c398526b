// Packets that are cut a chunk ahead and described only as they leave. So a batch of any size gets
// its rows written once, straight into its own memory. Not thread-safe.
#pragma once

#include <vector>

#include "atoms/stream.h"

namespace atom_fast::atoms {

class PacketQueue {
 public:
  // `pending` is the start of the first packet, which lies at `position` and meets `memory`.
  PacketQueue(const Settings& settings, const Memory& memory, std::int64_t packet_count,
              std::int64_t position, Text pending, std::size_t last_soft_cut);

  // Cuts `input`, and queues the packets that it finishes.
  void push(Text input, bool flush);

  std::size_t size() const { return ends_.size() - head_; }
  // The packets that have left, and what the next one takes from them.
  std::int64_t packet_count() const { return packet_count_; }
  const Memory& memory() const { return memory_; }

  // The position after the last byte that was pushed.
  std::int64_t end() const { return origin_ + text_.size(); }

  // The bytes after the last queued packet.
  Text pending() const { return {text_.data() + cut_bytes(), text_.size() - cut_bytes()}; }
  std::int64_t pending_start() const { return origin_ + cut_bytes(); }
  std::size_t last_soft_cut() const { return cursor_.last_soft_cut; }

  // These throw std::out_of_range if they are asked for more packets than are queued.

  // The first `count` packets with their contexts. They stay in the queue.
  Emitted peek(std::size_t count) const;
  // The first `count` packets with their features. The last `kept` of them stay in the queue.
  Emitted take(std::size_t count, std::size_t kept);
  // Moves on until packet_count() is at least `number`.
  void skip_to(std::int64_t number);
  // Drops packets that the memory has seen already.
  void discard(std::size_t count);

 private:
  std::size_t start_of(std::size_t packet) const { return packet ? ends_[packet - 1] : 0; }
  std::size_t cut_bytes() const { return start_of(ends_.size()); }
  void check_holds(std::size_t count) const;
  // `count` packets from number `first` of ends_. Writes their ends, from their own start, to
  // `ends`.
  Packets packets(std::size_t first, std::size_t count, std::int64_t* ends) const;
  // The first `count` packets, with a copy of their bytes and room for the detail.
  Emitted front(std::size_t count, Request::Detail detail) const;

  Settings settings_;
  Phases phases_;
  Memory memory_;
  std::int64_t packet_count_;
  std::int64_t origin_;             // The position of text_[0].
  std::vector<std::uint8_t> text_;  // The packets of ends_, and then the pending bytes.
  std::vector<std::int64_t> ends_;  // Offsets into text_.
  std::vector<Boundary> codes_;
  std::size_t head_ = 0;  // The packets before it have left.
  Cursor cursor_;         // Over the pending bytes.
};

}  // namespace atom_fast::atoms
