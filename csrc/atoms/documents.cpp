#include "atoms/documents.h"

#include <atomic>
#include <thread>

#include "support/parallel.h"

namespace atom_fast::atoms {
namespace {

// A delivery may have to wait for the GIL, which is not worth it for fewer documents.
constexpr std::size_t kSmallestDelivery = 32;

Emitted segmented(const Settings& settings, Text text) {
  Emitted emitted;
  Cursor cursor;
  emitted.settings = settings;
  segment(settings, text, true, cursor, emitted.cuts);
  emitted.make_room_for({Request::kFeatures});
  emitted.cuts.place_at(0, emitted.starts.data());
  return emitted;
}

std::size_t likely_packet_count(const Settings& settings, const std::vector<Text>& texts) {
  std::size_t bytes = 0;
  for (const Text& text : texts) bytes += text.size;
  return bytes / std::min<std::size_t>(settings.max_span, 32);
}

}  // namespace

void atomize_documents(const Settings& settings, const std::vector<Text>& texts,
                       std::size_t threads, const Deliver& deliver) {
  const std::size_t count = texts.size();
  const Phases phases(settings.phase_period, likely_packet_count(settings, texts));
  std::vector<Emitted> results(count);

  // The caller segments, which is a tenth of the work, and allocates. Memory that a short-lived
  // thread allocates goes back to the system when freed, to be faulted in again.
  std::atomic<std::size_t> ready{0};
  std::atomic<bool> abandoned{false};
  const auto segment_all = [&] {
    try {
      for (std::size_t index = 0; index < count; ready = ++index) {
        results[index] = segmented(settings, texts[index]);
      }
    } catch (...) {
      abandoned = true;
      throw;
    }
  };

  std::vector<std::atomic<bool>> done(count);
  std::size_t finished = 0, delivered = 0;
  const auto deliver_up_to = [&](std::size_t end) {
    deliver(results.data() + delivered, end - delivered);
    delivered = end;
  };
  const auto describe = [&](std::size_t index, std::size_t worker) {
    for (; ready <= index; std::this_thread::yield()) {
      if (abandoned) return;
    }
    Emitted& emitted = results[index];
    Memory memory;
    write_features(settings, emitted.packets(texts[index]), phases, memory, emitted.features.data(),
                   emitted.levels.data());
    done[index] = true;
    if (worker != 0 || threads == 1) return;
    // Groups halve toward the end, so that there are few of them and the last, which the other
    // threads cannot overlap, is short.
    while (finished < count && done[finished]) ++finished;
    if (finished - delivered >= std::max(kSmallestDelivery, count - finished)) {
      deliver_up_to(finished);
    }
  };
  parallel_for(count, threads, segment_all, describe);
  deliver_up_to(count);
}

}  // namespace atom_fast::atoms
