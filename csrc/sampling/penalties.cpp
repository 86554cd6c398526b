#include "sampling/penalties.h"

#include <algorithm>

namespace atom_fast::sampling {
namespace {

// A listed token's count goes up in twos. Its low bit is for a token that is seen but not counted.
constexpr std::uint32_t kSeen = 1, kCounted = 2;

void mark_tallied(const Tally& tally, std::size_t words, Tallied& tallied, Workspace& workspace) {
  if (tally.empty()) return;
  tallied.tally = &tally;
  std::uint32_t* __restrict const plain = workspace.plain.data();
  std::uint32_t* __restrict const edited = workspace.edited.data();
  std::uint32_t* __restrict const moved = tallied.bits.data();
  const std::uint32_t* const bits = tally.bits();
  for (std::size_t word = 0; word < words; ++word) {
    moved[word] = plain[word] & bits[word];
    plain[word] ^= moved[word];
    edited[word] |= moved[word];
  }
}

bool has_tallies(const Workspace& workspace) {
  return workspace.counted.tally || workspace.seen.tally;
}

// For a biased token, whose adjustment the tallies' scores have overwritten.
std::uint32_t tallied_count(std::int32_t token, const Workspace& workspace) {
  const Tally *const counted = workspace.counted.tally, *const seen = workspace.seen.tally;
  return (counted ? kCounted * counted->count_of(token) : 0) |
         (seen && seen->count_of(token) ? kSeen : 0);
}

}  // namespace

void mark_edited(const RowView& row, const HistoryIndex* index, Workspace& workspace) {
  std::uint32_t *const plain = workspace.plain.data(), *const edited = workspace.edited.data();
  Adjustment* const adjustments = workspace.adjustments.data();
  std::int32_t* const listed = workspace.edited_tokens.data();
  std::fill_n(edited, words_for(row.vocab_size), 0u);

  // A token's first mention resets its count, so no count is cleared beforehand. There is no
  // branch on that, since in real text it would be a coin toss.
  std::size_t count = 0;
  const auto mention = [&](std::uint32_t token, std::uint32_t added, std::uint32_t flag) {
    if (!row.has_token(token)) return;
    const std::uint32_t word = token / kWord, fresh = plain[word] & 1u << token % kWord;
    plain[word] ^= fresh;
    edited[word] |= fresh;
    adjustments[token].count = ((adjustments[token].count & (fresh ? 0u : ~0u)) + added) | flag;
    listed[count] = token;
    count += fresh != 0;
  };
  for (const Entry& entry : row.bias) mention(entry.key, 0, 0);

  workspace.counted.tally = workspace.seen.tally = nullptr;
  if (index) {
    mark_tallied(index->counted, words_for(row.vocab_size), workspace.counted, workspace);
    mark_tallied(index->seen, words_for(row.vocab_size), workspace.seen, workspace);
  }
  if (!has_tallies(workspace)) {
    const Run<std::int32_t> seen = row.penalized(), counted = row.counted();
    if (row.header.repetition_penalty != 1) {
      for (std::int32_t token : Run<std::int32_t>{seen.items, seen.size - counted.size}) {
        mention(token, 0, kSeen);
      }
    }
    for (std::int32_t token : counted) mention(token, kCounted, 0);
  }
  workspace.edited_count = count;
}

bool score_edited(const RowView& row, const Logits& logits, Workspace& workspace) {
  const float repetition = row.header.repetition_penalty;
  const float frequency = row.header.frequency_penalty;
  const float presence = row.header.presence_penalty;
  const Entry* bias = row.bias.begin();
  const bool is_tallied = has_tallies(workspace);
  bool any_nan = false;
  for (std::size_t index = 0; index < workspace.edited_count; ++index) {
    const std::uint32_t token = workspace.edited_tokens[index];
    float score = logits.at(token);
    // The biased tokens lead the list, in the order of their entries, less the masked ones.
    while (bias != row.bias.end() && std::uint32_t(bias->key) != token) ++bias;
    if (bias != row.bias.end()) score += simd::bit_cast<float>(bias++->value);

    const std::uint32_t count =
        is_tallied ? tallied_count(token, workspace) : workspace.adjustments[token].count;
    if (count) {
      if (repetition != 1) score = score > 0 ? score / repetition : score * repetition;
      if (count >= kCounted) score = score - frequency * float(count / kCounted) - presence;
    }
    workspace.adjustments[token].score = score;
    float& maximum = workspace.word_maxima[token / kWord];
    maximum = std::max(maximum, score);
    any_nan |= score != score;
  }
  return !any_nan;
}

}  // namespace atom_fast::sampling
