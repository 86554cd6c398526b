#include "sampling/penalties.h"

#include <algorithm>

namespace atom_fast::sampling {

void mark_edited(const RowView& row, Workspace& workspace) {
  std::uint32_t *const plain = workspace.plain.data(), *const edited = workspace.edited.data();
  Adjustment* const adjustments = workspace.adjustments.data();
  std::int32_t* const listed = workspace.edited_tokens.data();
  std::fill_n(edited, words_for(row.vocab_size), 0u);

  // A token's first mention resets its count, so no count is cleared beforehand. There is no
  // branch on that, since in real text it would be a coin toss.
  std::size_t count = 0;
  const auto mention = [&](std::uint32_t token, std::uint32_t times) {
    if (!row.has_token(token)) return;
    const std::uint32_t word = token / kWord, fresh = plain[word] & 1u << token % kWord;
    plain[word] ^= fresh;
    edited[word] |= fresh;
    adjustments[token].count = (adjustments[token].count & (fresh ? 0u : ~0u)) + times;
    listed[count] = token;
    count += fresh != 0;
  };
  for (const Entry& entry : row.bias) mention(entry.key, 0);
  for (std::int32_t token : row.history.last(row.header.penalty_window)) mention(token, 1);
  workspace.edited_count = count;
}

bool score_edited(const RowView& row, const Logits& logits, Workspace& workspace) {
  const float repetition = row.header.repetition_penalty;
  const float frequency = row.header.frequency_penalty;
  const float presence = row.header.presence_penalty;
  const Entry* bias = row.bias.begin();
  bool any_nan = false;
  for (std::size_t index = 0; index < workspace.edited_count; ++index) {
    const std::uint32_t token = workspace.edited_tokens[index];
    float score = logits.at(token);
    // The biased tokens lead the list, in the order of their entries, less the masked ones.
    while (bias != row.bias.end() && std::uint32_t(bias->key) != token) ++bias;
    if (bias != row.bias.end()) score += simd::bit_cast<float>(bias++->value);

    if (const std::int32_t count = workspace.adjustments[token].count) {
      if (repetition != 1) score = score > 0 ? score / repetition : score * repetition;
      score = score - frequency * float(count) - presence;
    }
    workspace.adjustments[token].score = score;
    float& maximum = workspace.word_maxima[token / kWord];
    maximum = std::max(maximum, score);
    any_nan |= score != score;
  }
  return !any_nan;
}

}  // namespace atom_fast::sampling
