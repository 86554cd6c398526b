// Each position's log-probability and entropy at a temperature, and their gradient.
//
// `scale` is log2(e) / temperature. A token's gap is (logit - the best logit) / temperature.
#pragma once

#include <cstddef>

#include "nats/nats.h"

namespace atom_fast::nats {

// What the backward pass keeps of a row.
struct Softmax {
  float best;
  float total;     // the sum of exp(gap)
  float mean_gap;  // weighted by probability
};

// Each output has one item per row. Ignored and faulty rows give 0 and NaN, as in token_nats.
void token_logprobs(const Batch& batch, float scale, std::size_t threads, float* logprobs,
                    float* entropy, Softmax* softmaxes);

// `by_logprob` and `by_entropy` are the loss's derivatives, one per row. `out` is contiguous
// [rows, vocab_size], in the logits' type. An ignored row gets zeros, and is not read.
void token_logprobs_gradient(const Batch& batch, float scale, const Softmax* softmaxes,
                             const float* by_logprob, const float* by_entropy, std::size_t threads,
                             char* out);

}  // namespace atom_fast::nats
