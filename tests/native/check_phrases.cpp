// Checks merging and counting against trying every phrase at every position. It needs no Python,
// so it also runs under an emulator and under sanitizers. Buffers have no byte to spare.
#include <algorithm>
#include <cstdio>
#include <random>
#include <vector>

#include "phrases/search.h"

namespace {

namespace phrases = atom_fast::phrases;
using List = std::vector<std::uint64_t>;

struct Answer {
  List merged;
  std::vector<std::int64_t> counts;
};

Answer oracle(const List& text, const std::vector<List>& listed, const List& new_ids) {
  Answer answer{{}, std::vector<std::int64_t>(listed.size())};
  for (std::size_t at = 0, done = 0; at < text.size(); ++at) {
    std::size_t longest = 0;
    std::uint64_t id = text[at];
    for (std::size_t index = 0; index < listed.size(); ++index) {
      const List& phrase = listed[index];
      if (phrase.size() > text.size() - at) continue;
      if (!std::equal(phrase.begin(), phrase.end(), text.begin() + at)) continue;
      ++answer.counts[index];
      if (phrase.size() > longest) longest = phrase.size(), id = new_ids[index];
    }
    if (at < done) continue;
    answer.merged.push_back(id);
    done = at + std::max<std::size_t>(longest, 1);
  }
  return answer;
}

template <typename Out>
List merged(const phrases::Ids& ids, const phrases::Phrases& all, const List& new_ids) {
  std::vector<Out> out(ids.count);
  out.resize(phrases::merge(ids, all, new_ids, out.data(), sizeof(Out) > ids.width, [] {}));
  return List(out.begin(), out.end());
}

template <typename Word>
bool agrees(std::mt19937_64& random) {
  const std::size_t sizes[] = {random() % 20, 4090 + random() % 12, random() % 14000};
  List text(sizes[random() % 3]), alphabet(1 + random() % (random() % 2 ? 3 : 40));
  for (auto& id : alphabet) id = static_cast<Word>(random()) >> 1;
  for (auto& id : text) id = alphabet[random() % alphabet.size()];

  std::vector<List> listed(random() % 10);
  phrases::Phrases all;
  List new_ids;
  for (List& phrase : listed) {
    const std::size_t start = random() % (text.size() + 1);
    const std::size_t length = random() % (random() % 20 ? 7 : 6000);
    phrase.assign(text.begin() + start, text.begin() + std::min(start + length, text.size()));
    if (phrase.empty() || random() % 3 == 0) {
      phrase.insert(random() % 2 ? phrase.begin() : phrase.end(), alphabet[0]);
    }
    all.ids.insert(all.ids.end(), phrase.begin(), phrase.end());
    all.bounds.push_back(all.ids.size());
    new_ids.push_back(random() % 128);
  }

  const bool is_signed = random() % 2, is_swapped = random() % 2, is_reversed = random() % 4 == 0;
  const std::size_t offset = random() % 2, step = sizeof(Word) + (random() % 2 ? 0 : 3);
  const std::size_t span = text.empty() ? 0 : (text.size() - 1) * step;
  std::vector<unsigned char> bytes(offset + span + sizeof(Word));
  unsigned char* data = bytes.data() + offset + (is_reversed ? span : 0);
  const std::ptrdiff_t stride = is_reversed ? -step : step;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const Word word = text[at];
    unsigned char* place = data + static_cast<std::ptrdiff_t>(at) * stride;
    std::memcpy(place, &word, sizeof word);
    if (is_swapped) std::reverse(place, place + sizeof word);
  }

  const phrases::Ids ids{data, text.size(), stride, sizeof(Word), is_signed, is_swapped};
  const Answer answer = oracle(text, listed, new_ids);
  return phrases::count(ids, all, [] {}) == answer.counts &&
         merged<Word>(ids, all, new_ids) == answer.merged &&
         merged<std::uint64_t>(ids, all, new_ids) == answer.merged;
}

}  // namespace

int main() {
  constexpr int kSeeds = 400;
  for (int seed = 0; seed < kSeeds; ++seed) {
    std::mt19937_64 random(seed);
    if (!agrees<std::uint8_t>(random) || !agrees<std::uint16_t>(random) ||
        !agrees<std::uint32_t>(random) || !agrees<std::uint64_t>(random)) {
      std::printf("phrases: seed %d disagrees with the oracle\n", seed);
      return 1;
    }
  }
  std::printf("phrases: %d cases agree with the oracle\n", 4 * kSeeds);
}
