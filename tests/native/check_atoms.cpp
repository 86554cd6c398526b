// Checks the atomizer's kernels, on each instruction set, against an oracle that shares no code
// with them. It needs no Python, so it also runs under an emulator and under sanitizers.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "atoms/ids.h"
#include "atoms/stream.h"
#include "simd/isa.h"

namespace {

namespace atoms = atom_fast::atoms;
namespace simd = atom_fast::simd;
using Bytes = std::vector<std::uint8_t>;

struct Packet {
  std::int64_t end;
  int code, level;
  std::vector<float> features;
};

char class_of(std::uint8_t byte) {
  if (byte == 9 || byte == 10 || byte == 13 || byte == 32) return 's';
  if (byte >= 128) return byte < 0xC0 ? 'c' : 'o';
  if (std::isdigit(byte)) return 'd';
  if (std::isalpha(byte)) return 'a';
  return std::ispunct(byte) ? 'p' : byte < 32 ? '^' : 'o';
}

bool is_complete(const Bytes& span, std::size_t length) {
  std::size_t stem = length;
  while (stem && class_of(span[stem - 1]) == 'c') --stem;
  if (!stem) return false;
  const int lead = span[stem - 1];
  return length - stem >= (lead > 0xF4 ? 0u : lead >= 0xF0 ? 3u : lead >= 0xE0 ? 2u : lead >= 0xC2);
}

int reason_of(const Bytes& span) {
  const char last = class_of(span.back());
  if (span.back() == 10 || span.back() == 13) return 3;
  if (last == 'p') return 2;
  if (last == 's') {
    return std::any_of(span.begin(), span.end(), [](int byte) { return class_of(byte) != 's'; });
  }
  if (span.size() < 2) return 0;
  const std::string pair{class_of(span[span.size() - 2]), last};
  return pair == "ad" || pair == "da" ? 4 : 0;
}

class Oracle {
 public:
  Oracle(const atoms::Settings& settings, const Bytes& text) : settings_(settings) {
    for (std::uint8_t byte : text) take(byte);
    if (!span_.empty()) emit(span_.size(), 6);
  }

  std::vector<Packet> packets;

 private:
  void take(std::uint8_t byte) {
    span_.push_back(byte);
    const std::size_t n = span_.size(), k = settings_.max_span;
    if (const int reason = reason_of(span_)) {
      if (settings_.eager || reason == 3 || (n >= 2 && n >= 3 * k / 4)) return emit(n, reason);
      soft_cut_ = n;
    }
    if (n < k || (k > 1 && !is_complete(span_, n))) return;
    if (settings_.eager) return emit(n, 5);
    std::size_t cut = soft_cut_;
    if (cut < 2 || cut >= n || !is_complete(span_, cut)) {
      cut = n - 1;
      while (cut >= 2 && !std::strchr("sp", class_of(span_[cut - 1]))) --cut;
    }
    if (cut < 2) return emit(n, 5);
    const char last = class_of(span_[cut - 1]);
    emit(cut, last == 's' ? 1 : last == 'p' ? 2 : 5);
  }

  void emit(std::size_t length, int code) {
    const Bytes payload(span_.begin(), span_.begin() + length);
    span_.erase(span_.begin(), span_.begin() + length);
    soft_cut_ = 0;
    std::string classes;
    std::vector<float> row(320);
    for (std::uint8_t byte : payload) classes += class_of(byte), ++row[byte];
    const auto count = [&](char kind) { return std::count(classes.begin(), classes.end(), kind); };
    const int level = code == 3 || row[10] ? 3 : code == 2 || count('p') ? 2 : 1;
    const double n = length, k = settings_.max_span, period = settings_.phase_period;
    double below_32 = 0, entropy = 0, changes = 0;
    for (int byte = 0; byte < 256; ++byte) {
      if (!row[byte]) continue;
      if (byte < 32) below_32 += row[byte];
      row[byte] /= static_cast<float>(length);
      entropy += row[byte] * std::log2(static_cast<double>(row[byte]));
    }
    for (std::size_t at = 1; at < length; ++at) changes += classes[at] != classes[at - 1];
    row[256 + payload.front() / 16] = row[272 + payload.back() / 16] = 1;
    const double phase = 2 * M_PI * std::fmod(static_cast<double>(position_), period) / period;
    const double cosine = pass_context(row);
    const double scalars[] = {n / k,
                              count('s') / n,
                              count('d') / n,
                              count('a') / n,
                              count('p') / n,
                              below_32 / n,
                              -entropy / 8,
                              changes / std::max(n - 1, 1.0),
                              payload.front() / 255.0,
                              payload.back() / 255.0,
                              std::sin(phase),
                              std::cos(phase),
                              previous_length_ / k,
                              (cosine + 1) / 2,
                              code / 7.0,
                              level / 3.0};
    std::copy(std::begin(scalars), std::end(scalars), row.begin() + 288);
    previous_length_ = n;
    packets.push_back({position_ += length, code, level, row});
  }

  // Writes the context into the row and updates it. Returns its cosine with the row's nibbles.
  double pass_context(std::vector<float>& row) {
    double dot = 0, nibbles_squared = 0, context_squared = 0;
    for (int nibble = 0; nibble < 16; ++nibble) {
      float share = 0;
      for (int part = 0; part < 4; ++part) {
        float sum = 0;
        for (int high = part; high < 16; high += 4) sum += row[16 * high + nibble];
        share += sum;
      }
      const double old = row[304 + nibble] = context_[nibble];
      dot += old * share, context_squared += old * old, nibbles_squared += double{share} * share;
      const volatile float kept = context_[nibble] * 0.85f, added = 0.15f * share;
      context_[nibble] = kept + added;
    }
    const double norms = std::sqrt(nibbles_squared) * std::sqrt(context_squared);
    return norms <= 1e-12 ? 0 : dot / norms;
  }

  atoms::Settings settings_;
  Bytes span_;
  std::size_t soft_cut_ = 0;
  std::int64_t position_ = 0;
  double previous_length_ = 0;
  float context_[16] = {};
};

// Stretches that each mix a few kinds of piece, in uneven shares, with now and then a long run.
Bytes awkward_text(std::mt19937_64& random, std::size_t size) {
  static const std::vector<std::string> kPieces = {
      "a",  "Zed", "ferry", "7",    " ",    " ",    "\t",   "\n",   "\r",   ".",    "_",    "ж",
      "渡", "🚢",  "\x7f",  "\x0b", "\x80", "\xbf", "\xc1", "\xc2", "\xe0", "\xf0", "\xf4", "\xf5"};
  Bytes text;
  while (text.size() < size) {
    std::vector<std::string> mix;
    for (int kinds = 1 + random() % 6; kinds--;) {
      const std::string any_byte(1, static_cast<char>(random()));
      const std::size_t share = 1 << random() % 5;
      mix.insert(mix.end(), share, random() % 8 ? kPieces[random() % kPieces.size()] : any_byte);
    }
    const int most = random() % 16 ? 200 : 3000;
    for (int pieces = random() % most; pieces--;) {
      const std::string& piece = mix[random() % mix.size()];
      for (int times = random() % 64 ? 1 : random() % 70; times--;) {
        text.insert(text.end(), piece.begin(), piece.end());
      }
    }
  }
  return Bytes(text.begin(), text.begin() + size);
}

// Feeds the text in chunks of up to `longest` bytes, each in a block of its own so that a
// sanitizer sees any read past one.
std::vector<Packet> atomize(const atoms::Settings& settings, const Bytes& text, std::size_t longest,
                            std::mt19937_64 random) {
  atoms::Stream stream(settings);
  std::vector<Packet> packets;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t size = std::min<std::size_t>(text.size() - at, 1 + random() % longest);
    const Bytes chunk(text.begin() + at, text.begin() + at + size);
    at += size;
    const bool flush = at == text.size();
    atoms::Stream skipping = stream;
    const auto skipped =
        skipping.feed({chunk.data(), size}, false, flush, {atoms::Request::kContexts});
    const auto fed = stream.feed({chunk.data(), size}, false, flush, {atoms::Request::kFeatures});
    if (*skipping.context != *stream.context) return {};
    for (std::size_t index = 0; index < fed.cuts.count; ++index) {
      const float* row = &fed.features[index * 320];
      if (skipped.levels[index] != fed.levels[index] ||
          std::memcmp(&skipped.contexts[index], row + 304, sizeof(atoms::Context))) {
        return {};
      }
      packets.push_back(
          {fed.cuts.ends[index], fed.cuts.codes[index], fed.levels[index], {row, row + 320}});
    }
  }
  return packets;
}

// Says where they first differ. `tolerance` is for the four columns that the format leaves inexact.
std::string difference(const std::vector<Packet>& actual, const std::vector<Packet>& expected,
                       double tolerance) {
  for (std::size_t index = 0; index < std::min(actual.size(), expected.size()); ++index) {
    const Packet &ours = actual[index], &theirs = expected[index];
    if (ours.end != theirs.end || ours.code != theirs.code || ours.level != theirs.level) {
      return "span " + std::to_string(index);
    }
    for (int column = 0; column < 320; ++column) {
      const float a = ours.features[column], b = theirs.features[column];
      const bool is_inexact = column == 294 || column == 298 || column == 299 || column == 301;
      if (std::memcmp(&a, &b, sizeof a) && !(is_inexact && std::abs(a - b) < tolerance)) {
        return "packet " + std::to_string(index) + ", column " + std::to_string(column);
      }
    }
  }
  return actual.size() == expected.size() ? "" : "the number of packets";
}

// Enough rows to be stored past the cache, on and off a cache-line boundary.
bool many_rows_agree() {
  std::mt19937_64 random(0);
  const Bytes text = awkward_text(random, 30 * atoms::kFewestStreamedRows);
  const atoms::Settings settings{36, 256, true};
  std::vector<float> first;
  for (simd::Isa isa : simd::available_isas()) {
    simd::set_isa(simd::isa_name(isa));
    atoms::Cuts cuts;
    atoms::Cursor cursor;
    atoms::segment(settings, {text.data(), text.size()}, true, cursor, cuts);
    const std::size_t count = atoms::kFewestStreamedRows + 3, size = count * 320;
    if (cuts.count < count) return false;
    const atoms::Packets packets{
        {text.data(), text.size()}, cuts.ends.data(), cuts.codes.data(), count, 0};
    const atoms::Column<float> room(size + 1);
    Bytes levels(count);
    for (float* rows : {room.data(), room.data() + 1}) {
      std::fill_n(rows, size, -1.0f);
      atoms::Memory memory;
      atoms::write_features(settings, packets, memory, rows, levels.data());
      if (first.empty()) first.assign(rows, rows + size);
      if (std::memcmp(rows, first.data(), size * sizeof(float))) return false;
    }
  }
  return true;
}

using Ids = std::vector<atoms::Id>;

Ids oracle_ids(const atoms::Settings& settings, const Bytes& text) {
  Ids ids{257};
  std::int64_t at = 0;
  for (const Packet& packet : Oracle(settings, text).packets) {
    while (at < packet.end) ids.push_back(text[at++]);
    ids.push_back(258 + packet.code);
  }
  ids.push_back(258);
  return ids;
}

// Feeds documents in calls of random extent, which may stop inside one. Each piece, and each
// output, is a block of exactly the size that is asked for. Says what went wrong.
std::string id_difference(const atoms::Settings& settings, const std::vector<Bytes>& documents,
                          const std::vector<Ids>& expected, std::mt19937_64 random) {
  atoms::IdStream writer(settings), counter(settings);
  Ids actual, whole;
  std::vector<std::size_t> sizes(documents.size());
  for (std::size_t next = 0, at = 0; next < documents.size();) {
    const std::size_t first = next;
    std::vector<Bytes> pieces;
    bool finish = true;
    for (int left = 1 + random() % 20; left-- && next < documents.size();) {
      const Bytes& document = documents[next];
      finish = left || random() % 4 == 0;
      const std::size_t end = finish ? document.size() : at + random() % (document.size() - at + 1);
      pieces.emplace_back(document.begin() + at, document.begin() + end);
      at = finish ? 0 : end;
      next += finish;
    }
    std::vector<atoms::Text> texts;
    std::size_t bytes = 0;
    for (const Bytes& piece : pieces) {
      texts.push_back({piece.data(), piece.size()});
      bytes += piece.size();
    }
    Ids out(writer.room(bytes, texts.size()));
    actual.insert(actual.end(), out.data(), out.data() + writer.write(texts, finish, out.data()));
    std::vector<std::int64_t> counts(texts.size());
    counter.count(texts, finish, counts.data());
    for (std::size_t index = 0; index < counts.size(); ++index)
      sizes[first + index] += counts[index];
  }
  for (std::size_t index = 0; index < documents.size(); ++index) {
    const Bytes& document = documents[index];
    const atoms::Ids ids = atoms::IdStream::encode(settings, {document.data(), document.size()});
    if (Ids(ids.values.data(), ids.values.data() + ids.count) != expected[index]) return "encode";
    if (ids.capacity > ids.count * 9 / 8 + 64) return "the memory kept";
    if (sizes[index] != expected[index].size()) return "count";
    whole.insert(whole.end(), expected[index].begin(), expected[index].end());
  }
  for (int code = 1; code <= 6; ++code) {
    if (writer.markers()[code - 1] != std::count(whole.begin(), whole.end(), 258 + code)) {
      return "markers";
    }
  }
  return actual == whole ? "" : "write";
}

// The widest character of each width fills all of the buffer for its UTF-8.
template <typename Point>
bool points_agree(Point point, const std::string& utf8) {
  const std::vector<Point> points(70001, point);
  Bytes text;
  while (text.size() < points.size() * utf8.size())
    text.insert(text.end(), utf8.begin(), utf8.end());
  const atoms::Ids ids = atoms::IdStream::encode_points({}, points.data(), points.size());
  return Ids(ids.values.data(), ids.values.data() + ids.count) == oracle_ids({}, text);
}

bool ids_agree(const atoms::Settings& settings, int seed, std::mt19937_64& random) {
  std::vector<Bytes> documents;
  std::vector<Ids> expected;
  // Some seeds have a document that takes several stages. Newlines are the worst case for room.
  for (int index = 0; index < 30; ++index) {
    const std::size_t size =
        index == 15 && seed % 7 == 0 ? 140000 : random() % (1 << random() % 11);
    documents.push_back(random() % 8 ? awkward_text(random, size) : Bytes(size, '\n'));
    expected.push_back(oracle_ids(settings, documents.back()));
  }
  for (simd::Isa isa : simd::available_isas()) {
    simd::set_isa(simd::isa_name(isa));
    const std::string wrong = id_difference(settings, documents, expected, random);
    if (!wrong.empty()) {
      std::printf("ids: seed %d on %s differs in %s\n", seed, simd::isa_name(isa).c_str(),
                  wrong.c_str());
      return false;
    }
  }
  return true;
}

}  // namespace

// Takes the number of seeds to try.
int main(int argc, char** argv) {
  const int seeds = argc > 1 ? std::atoi(argv[1]) : 120;
  const std::size_t spans[] = {1, 2, 3, 4, 5, 8, 16, 31, 32, 33, 54, 55, 100, 2048, 2049};
  const double periods[] = {256, 10, 2.5, 1e9};
  if (!points_agree<std::uint8_t>(0xE9, "é") || !points_agree<std::uint16_t>(0x6E21, "渡") ||
      !points_agree<std::uint32_t>(0x1F6A2, "🚢") || !points_agree<std::uint32_t>('a', "a")) {
    std::printf("ids: code points differ from their UTF-8\n");
    return 1;
  }
  if (!many_rows_agree()) {
    std::printf("atoms: a large matrix differs between instruction sets\n");
    return 1;
  }
  std::size_t checked = 0;
  for (int seed = 0; seed < seeds; ++seed) {
    std::mt19937_64 random(seed);
    const atoms::Settings settings{spans[seed % std::size(spans)], periods[random() % 4],
                                   seed % 2 == 1};
    const Bytes text = awkward_text(random, random() % (settings.max_span < 8 ? 10000 : 40000));
    const std::vector<Packet> expected = Oracle(settings, text).packets;
    std::vector<Packet> first;
    for (simd::Isa isa : simd::available_isas()) {
      simd::set_isa(simd::isa_name(isa));
      for (std::size_t longest : {std::size_t{1} << 40, std::size_t{600}}) {
        const std::vector<Packet> actual = atomize(settings, text, longest, random);
        if (first.empty()) first = actual;
        const std::string wrong = difference(actual, expected, 5e-7) + difference(actual, first, 0);
        if (!wrong.empty()) {
          std::printf("atoms: seed %d on %s differs in %s\n", seed, simd::isa_name(isa).c_str(),
                      wrong.c_str());
          return 1;
        }
      }
    }
    if (!ids_agree(settings, seed, random)) return 1;
    checked += expected.size();
  }
  for (simd::Isa isa : simd::available_isas()) {
    std::printf("atoms: %zu packets agree on %s\n", checked, simd::isa_name(isa).c_str());
  }
}
