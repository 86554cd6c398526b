// One row, from logits to token.
//
// A single pass over the logits finds the best score in each word of 32 tokens. Those maxima bound
// all that follows, so top-k, min-p and the draw revisit only a few words. Only a sum over the
// whole row takes a second pass: for top-p without top-k, top-n-sigma or unfiltered
// log-probabilities.

namespace {

// clang-format off: each part needs those above it.
#include "simd/floats.inl"
#include "simd/compress.inl"
#include "simd/total.inl"
#include "sampling/scores.inl"
#include "sampling/dry.inl"
#include "sampling/tallies.inl"
#include "sampling/weights.inl"
#include "sampling/select.inl"
#include "sampling/sigma.inl"
#include "sampling/filters.inl"
#include "sampling/xtc.inl"
#include "sampling/noise.inl"
#include "sampling/draw.inl"
#include "sampling/report.inl"
// clang-format on

void write_probabilities(const Scores& scores, const Words& words, const Weigher& weigher, Cut cut,
                         double total, std::size_t vocab_size, float* out) {
  const float factor = 1 / total;
  for (std::size_t index = 0; index < words.count; ++index) {
    const std::size_t word = words.ids[index], first = word * kWord;
    Word shares = weigher.weigh(scores.kept(word, cut));
    for (Floats& part : shares.parts) part *= factor;
    std::memcpy(out + first, &shares, std::min<std::size_t>(kWord, vocab_size - first) * 4);
  }
}

void write_kept(const Scores& scores, const Words& words, Cut cut, char* out) {
  for (std::size_t index = 0; index < words.count; ++index) {
    const std::uint32_t bits = scores.kept(words.ids[index], cut).allowed_bits();
    std::memcpy(out + words.ids[index] * sizeof bits, &bits, sizeof bits);
  }
}

}  // namespace

Status sample_row(const RowView& row, const Logits& logits, Workspace& workspace, Wanted wanted) {
  const Scores scores(logits, workspace);
  Words words = scores.all_words(row.vocab_size);
  if (!scores.find_maxima(words) || !score_all_edited(row, logits, workspace)) {
    return Status::kNotFinite;
  }
  const float best = largest(words.maxima, words.count);
  if (best == kInfinity) return Status::kNotFinite;
  if (best == -kInfinity) return Status::kNoAllowedToken;

  const bool reports_logits = wanted.report && wanted.report->mode != Mode::kProcessed;
  const Words all_words = reports_logits ? set_aside(words, workspace) : Words{};

  Weigher weigher(best, row.header.scale);
  Cut cut = apply_filters(row.header, scores, best, words, workspace);
  if (row.header.xtc_probability > 0) {
    weigher = Weigher(reweight(row.header, scores, words, best, cut, workspace), 1);
    cut = {kLowest};
  }
  // Only logits that change under the step can leave no word.
  if (!words.count) return Status::kNoAllowedToken;

  double total = 0;
  if (wanted.logprob || wanted.probabilities) {
    total = weigh_words<true>(scores, words, weigher, cut, workspace.per_word.data());
  }
  if (wanted.probabilities) {
    write_probabilities(scores, words, weigher, cut, total, row.vocab_size, wanted.probabilities);
  }
  if (wanted.kept) write_kept(scores, words, cut, wanted.kept);
  if (wanted.token) {
    const Winner winner = draw(row.header, scores, words, weigher, cut, workspace);
    if (winner.id < 0) return Status::kNoAllowedToken;
    *wanted.token = winner.id;
    if (wanted.logprob) *wanted.logprob = std::log(winner.mass / total);
  }
  if (reports_logits) {
    if (unmask_maxima(scores, all_words, row.vocab_size, workspace)) {
      report_logits(row, logits, all_words, *wanted.token, workspace, *wanted.report);
    }
  } else if (wanted.report) {
    report_kept(scores, words, weigher, cut, *wanted.token, workspace, *wanted.report);
  }
  return Status::kOk;
}

#include "sampling/contenders.inl"

void report_row(const RowView& row, const Logits& logits, std::int32_t token, Workspace& workspace,
                Report& report) {
  unmask(row.vocab_size, workspace);
  const Scores scores(logits, workspace);
  const Words words = scores.all_words(row.vocab_size);
  if (scores.find_maxima(words)) report_logits(row, logits, words, token, workspace, report);
}
