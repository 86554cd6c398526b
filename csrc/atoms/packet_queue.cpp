#include "atoms/packet_queue.h"

#include <stdexcept>

namespace atom_fast::atoms {
namespace {

// A queue lives long, so any period of up to half as many bytes is worth a table.
constexpr std::size_t kPhaseLookups = 16384;

template <typename Item>
void make_room(std::vector<Item>& items, std::size_t extra) {
  if (items.capacity() - items.size() < extra) items.reserve(2 * items.size() + extra);
}

}  // namespace

PacketQueue::PacketQueue(const Settings& settings, const Memory& memory, std::int64_t packet_count,
                         std::int64_t position, Text pending, std::size_t last_soft_cut)
    : settings_(settings),
      phases_(settings.phase_period, kPhaseLookups),
      memory_(memory),
      packet_count_(packet_count),
      origin_(position),
      text_(pending.bytes, pending.bytes + pending.size),
      cursor_(Cursor::holding(pending.bytes, 0, pending.size)) {
  cursor_.last_soft_cut = last_soft_cut;
}

void PacketQueue::push(Text input, bool flush) {
  if (const std::size_t gone = start_of(head_)) {
    text_.erase(text_.begin(), text_.begin() + gone);
    ends_.erase(ends_.begin(), ends_.begin() + head_);
    codes_.erase(codes_.begin(), codes_.begin() + head_);
    for (std::int64_t& end : ends_) end -= gone;
    origin_ += gone;
    head_ = 0;
  }
  const std::size_t offset = cut_bytes(), held = text_.size();
  text_.resize(held + input.size);
  std::copy_n(input.bytes, input.size, text_.data() + held);
  Cursor cursor = cursor_;
  Cuts cuts;
  try {
    segment(settings_, pending(), flush, cursor, cuts);
    make_room(ends_, cuts.count);
    make_room(codes_, cuts.count);
  } catch (...) {
    text_.resize(held);
    throw;
  }
  std::for_each_n(cuts.ends.data(), cuts.count, [=](std::int64_t& end) { end += offset; });
  ends_.insert(ends_.end(), cuts.ends.data(), cuts.ends.data() + cuts.count);
  codes_.insert(codes_.end(), cuts.codes.data(), cuts.codes.data() + cuts.count);
  cursor.seen -= cursor.start;
  cursor.start = 0;
  cursor_ = cursor;
}

Emitted PacketQueue::peek(std::size_t count) const {
  Emitted emitted = front(count, Request::kContexts);
  Memory memory = memory_;
  follow_context(emitted.packets({emitted.joined.data(), emitted.joined.size()}), memory,
                 emitted.contexts.data(), emitted.levels.data());
  return emitted;
}

Emitted PacketQueue::take(std::size_t count, std::size_t kept) {
  if (kept > count) throw std::out_of_range("cannot keep more packets than are taken");
  Emitted emitted = front(count, Request::kFeatures);
  const std::size_t leaving = count - kept;
  const Column<std::int64_t> ends(std::max(leaving, kept));
  Memory memory = memory_;
  write_features(settings_, packets(head_, leaving, ends.data()), phases_, memory,
                 emitted.features.data(), emitted.levels.data());
  if (kept) {
    Memory ahead = memory;
    write_features(settings_, packets(head_ + leaving, kept, ends.data()), phases_, ahead,
                   emitted.features.data() + leaving * kFeatureDim, &emitted.levels[leaving]);
  }
  emitted.cuts.place_at(emitted.position, emitted.starts.data());
  memory_ = memory;
  discard(leaving);
  return emitted;
}

void PacketQueue::skip_to(std::int64_t number) {
  if (number <= packet_count_) return;
  const std::size_t count = number - packet_count_;
  check_holds(count);
  const Column<std::int64_t> ends(count);
  follow_context(packets(head_, count, ends.data()), memory_, nullptr, nullptr);
  discard(count);
}

void PacketQueue::discard(std::size_t count) {
  check_holds(count);
  head_ += count;
  packet_count_ += count;
}

void PacketQueue::check_holds(std::size_t count) const {
  if (count > size()) throw std::out_of_range("the queue holds fewer packets");
}

Packets PacketQueue::packets(std::size_t first, std::size_t count, std::int64_t* ends) const {
  const std::int64_t start = start_of(first);
  std::transform(ends_.data() + first, ends_.data() + first + count, ends,
                 [=](std::int64_t end) { return end - start; });
  const Text text{text_.data() + start, text_.size() - start};
  return {text, ends, codes_.data() + first, count, origin_ + start};
}

Emitted PacketQueue::front(std::size_t count, Request::Detail detail) const {
  check_holds(count);
  Emitted emitted;
  emitted.cuts.make_room(count);
  emitted.cuts.count = count;
  const Packets first = packets(head_, count, emitted.cuts.ends.data());
  std::copy_n(first.codes, count, emitted.cuts.codes.data());
  emitted.joined.assign(first.text.bytes, first.text.bytes + emitted.cuts.start_of(count));
  emitted.settings = settings_;
  emitted.position = first.position;
  emitted.previous_length = memory_.previous_length;
  emitted.make_room_for({detail});
  return emitted;
}

}  // namespace atom_fast::atoms
