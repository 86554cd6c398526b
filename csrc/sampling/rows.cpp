#include "sampling/rows.h"

#include <algorithm>

#include "sampling/histories.h"

namespace atom_fast::sampling {

RowView::RowView(const Tables& tables, std::size_t row)
    : header(tables.headers[row]),
      vocab_size(tables.vocab_size),
      permitted(tables.permitted + row * words_for(vocab_size)),
      index(tables.histories ? &tables.histories->index(row) : nullptr) {
  const auto length = std::clamp<std::int64_t>(header.length, 0, tables.history_columns - 1);
  history = {tables.history + row * tables.history_columns, std::size_t(length)};

  std::int64_t taken = 0;
  const auto take_until = [&](std::int64_t end) {
    const std::int64_t first = taken;
    taken = std::clamp<std::int64_t>(end, first, tables.entry_columns);
    return Run<Entry>{tables.entries + row * tables.entry_columns + first,
                      std::size_t(taken - first)};
  };
  bias = take_until(header.bias_end);
  forced = take_until(header.forced_end);
  stops = take_until(header.stop_end);
  bad_words = take_until(header.bad_words_end);
  start_tag = take_until(header.start_tag_end);
  end_tag = take_until(header.end_tag_end);
  breakers = take_until(header.breakers_end);
}

}  // namespace atom_fast::sampling
