#include "phrases/search.h"

#include "phrases/sieve.h"

namespace atom_fast::phrases {
namespace {

using State = Automaton::State;

constexpr std::size_t kBlock = 4096;

// Takes blocks from left to right, as a memory map likes, and each block from right to left.
// `on_state(position, state)` hears, once each, of at least the positions where a phrase starts.
// `on_block(first, last, words)` follows, with the ids from `first` up to `last`.
template <typename Word, typename OnState, typename OnBlock>
void scan(const Ids& ids, const Phrases& phrases, const Automaton& automaton, const Poll& poll,
          const OnState& on_state, const OnBlock& on_block) {
  // A phrase may run past its block. No block is shorter than that, so no id is read three times.
  std::size_t overhang = 0;
  for (std::size_t phrase = 0; phrase < phrases.size(); ++phrase) {
    overhang = std::max(overhang, phrases.length(phrase) - 1);
  }
  const std::size_t block = std::max(kBlock, overhang);
  const Sieve sieve(phrases);
  std::vector<std::uint32_t> ends(std::min(block + overhang, ids.count));
  std::vector<Word> buffer(1 + ends.size());
  Word* words = buffer.data() + 1;

  for (std::size_t first = 0; first < ids.count; first += block) {
    poll();
    const std::size_t size = std::min(block + overhang, ids.count - first);
    read(ids, first, size, words);
    std::size_t at = size;
    for (std::size_t left = sieve.sift(words, size, ends.data()); left--;) {
      if (ends[left] >= at) continue;
      // At the root no match is under way, so the ids up to the next possible end can be skipped.
      at = ends[left] + 1;
      State state = Automaton::kRoot;
      do {
        state = automaton.step(state, words[--at]);
        if (at < block) on_state(first + at, state);
      } while (state != Automaton::kRoot && at);
    }
    on_block(first, first + std::min(block, size), words);
  }
}

template <typename Word, typename Out>
std::size_t merge_into(const Ids& ids, const Phrases& phrases, const std::vector<Id>& new_ids,
                       Out* out, const Poll& poll) {
  struct Match {
    std::size_t start;
    std::uint32_t phrase;
  };
  const Automaton automaton(phrases);
  std::vector<Match> matches;  // A block's, with the leftmost last.
  std::size_t done = 0;        // Ids before this one are copied or merged.
  Out* next = out;
  const auto note = [&](std::size_t position, State state) {
    const std::uint32_t phrase = automaton.longest(state);
    if (phrase != Automaton::kNoPhrase) matches.push_back({position, phrase});
  };
  const auto write = [&](std::size_t first, std::size_t last, const Word* words) {
    const auto copy_up_to = [&](std::size_t stop) {
      next = std::copy(words + (done - first), words + (stop - first), next);
      done = stop;
    };
    for (; !matches.empty(); matches.pop_back()) {
      const Match& match = matches.back();
      if (match.start < done) continue;
      copy_up_to(match.start);
      *next++ = new_ids[match.phrase];
      done += phrases.length(match.phrase);
    }
    if (done < last) copy_up_to(last);
  };
  scan<Word>(ids, phrases, automaton, poll, note, write);
  return next - out;
}

}  // namespace

std::vector<std::int64_t> count(const Ids& ids, const Phrases& phrases, const Poll& poll) {
  const Automaton automaton(phrases);
  std::vector<std::int64_t> visits(automaton.states());
  with_word(ids.width, [&](auto word) {
    const auto note = [&](std::size_t, State state) { ++visits[state]; };
    scan<decltype(word)>(ids, phrases, automaton, poll, note, [](auto...) {});
  });
  return automaton.occurrences(std::move(visits));
}

std::size_t merge(const Ids& ids, const Phrases& phrases, const std::vector<Id>& new_ids, void* out,
                  bool widen, const Poll& poll) {
  return with_word(ids.width, [&](auto word) {
    using Word = decltype(word);
    return widen ? merge_into<Word>(ids, phrases, new_ids, static_cast<Id*>(out), poll)
                 : merge_into<Word>(ids, phrases, new_ids, static_cast<Word*>(out), poll);
  });
}

}  // namespace atom_fast::phrases
