// The scratch memory of one thread. It lasts from step to step, and only its bits are ever cleared.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "sampling/rows.h"

namespace atom_fast::sampling {

// Left uninitialised, so the pages that no step touches cost nothing.
template <typename Item>
class Scratch {
 public:
  explicit Scratch(std::size_t size) : items_(new Item[size + kSpare]) {}

  Item* data() const { return items_.get(); }
  Item& operator[](std::size_t index) const { return items_[index]; }

 private:
  // Loops pad a list to whole vectors.
  static constexpr std::size_t kSpare = 64;

  std::unique_ptr<Item[]> items_;
};

// A token whose score is not its logit. It holds its count until it has its score.
union Adjustment {
  std::int32_t count;
  float score;
};

class Tally;

// The edited tokens that are scored from a tally, if there is one.
struct Tallied {
  const Tally* tally;
  Scratch<std::uint32_t> bits;
};

struct Workspace {
  explicit Workspace(std::size_t words) : words(words) {}

  const std::size_t words;
  const std::size_t tokens = words * kWord;

  Scratch<char> gathered{tokens * sizeof(float)};  // a strided row, made contiguous

  // Two disjoint sets of bits, which together are the allowed tokens.
  Scratch<std::uint32_t> plain{words}, edited{words};
  Scratch<Adjustment> adjustments{tokens};  // by token, valid where `edited` has a bit
  Tallied counted{nullptr, Scratch<std::uint32_t>{words}};
  Tallied seen{nullptr, Scratch<std::uint32_t>{words}};
  Scratch<std::int32_t> edited_tokens{tokens};  // the others
  std::size_t edited_count = 0;
  std::vector<std::int32_t> opening, borders;  // of an n-gram

  // DRY: the tokens that would extend a repeat, each one's place in that list, and the lengths of
  // matches by distance.
  struct Repeat {
    std::uint32_t token, length;
  };
  std::vector<Repeat> repeats;
  Scratch<std::uint32_t> repeat_places{tokens};
  std::vector<std::uint32_t> match_lengths;

  // The words still in play, in order, with each one's best score.
  Scratch<std::int32_t> word_ids{words};
  Scratch<float> word_maxima{words};
  Scratch<float> per_word{words}, uniforms{words};
  // For a report on the logits: every word, with its best logit.
  Scratch<std::int32_t> logit_word_ids{words};
  Scratch<float> logit_maxima{words};

  Scratch<float> candidates{tokens}, above{tokens}, below{tokens};
};

}  // namespace atom_fast::sampling
