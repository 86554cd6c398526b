// Hash tables for the automaton: flat, and with no allocation for each entry.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "grammar/network.h"

namespace atom_fast::grammar {

inline std::uint64_t scramble(std::uint64_t value) {
  value *= 0x9E3779B97F4A7C15;
  return value ^ value >> 32;
}

// Gives equal lists of words one number, counting from 0.
class Interner {
 public:
  using Words = Run<std::uint64_t>;

  std::int32_t intern(const std::vector<std::uint64_t>& words) {
    if (2 * size() >= slots_.size()) grow();
    std::int32_t& slot = slot_of({words.data(), words.data() + words.size()});
    if (slot < 0) {
      words_.insert(words_.end(), words.begin(), words.end());
      starts_.push_back(words_.size());
      slot = size() - 1;
    }
    return slot;
  }

  // Good until the next list is interned.
  Words operator[](std::int32_t number) const {
    return {words_.data() + starts_[number], words_.data() + starts_[number + 1]};
  }

  std::size_t size() const { return starts_.size() - 1; }
  std::size_t bytes() const { return 8 * (words_.size() + starts_.size()) + 4 * slots_.size(); }

 private:
  std::int32_t& slot_of(Words words) {
    std::uint64_t hash = 0;
    for (std::uint64_t word : words) hash = scramble(scramble(word) + hash);
    for (;; ++hash) {
      std::int32_t& slot = slots_[hash & (slots_.size() - 1)];
      if (slot < 0) return slot;
      const Words stored = (*this)[slot];
      if (std::equal(words.first, words.last, stored.first, stored.last)) return slot;
    }
  }

  void grow() {
    slots_ = std::vector<std::int32_t>(std::max<std::size_t>(16, 4 * slots_.size()), -1);
    for (std::size_t number = 0; number < size(); ++number) slot_of((*this)[number]) = number;
  }

  std::vector<std::uint64_t> words_;
  std::vector<std::size_t> starts_{0};
  std::vector<std::int32_t> slots_;
};

// Words in the order of their first arrival. Clearing costs no more than filling did.
class WordSet {
 public:
  void insert(std::uint64_t word) {
    if (2 * words_.size() >= slots_.size()) grow();
    if (place(word)) words_.push_back(word);
  }

  void clear() {
    words_.clear();
    ++round_;
  }

  std::size_t size() const { return words_.size(); }
  std::uint64_t operator[](std::size_t index) const { return words_[index]; }

 private:
  struct Slot {
    std::uint64_t word, round;
  };

  bool place(std::uint64_t word) {
    for (std::uint64_t hash = scramble(scramble(word));; ++hash) {
      Slot& slot = slots_[hash & (slots_.size() - 1)];
      if (slot.round != round_) return slot = {word, round_}, true;
      if (slot.word == word) return false;
    }
  }

  void grow() {
    slots_ = std::vector<Slot>(std::max<std::size_t>(64, 2 * slots_.size()));
    for (std::uint64_t word : words_) place(word);
  }

  std::vector<std::uint64_t> words_;
  std::vector<Slot> slots_;
  std::uint64_t round_ = 1;
};

}  // namespace atom_fast::grammar
