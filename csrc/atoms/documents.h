// Many whole documents at once, on several threads.
#pragma once

#include <functional>
#include <vector>

#include "atoms/stream.h"

namespace atom_fast::atoms {

// Takes the results of the next `count` documents, and may move from them.
using Deliver = std::function<void(Emitted* results, std::size_t count)>;

// The packets and features of each text, as a stream of its own. They are delivered in order, in a
// few groups, on the calling thread, while the other threads work on the rest.
void atomize_documents(const Settings& settings, const std::vector<Text>& texts,
                       std::size_t threads, const Deliver& deliver);

}  // namespace atom_fast::atoms
