// For each parameter, a map of ranks by steps that says where it got a gradient. Its size has a bound.
#pragma once

#include "analyzer/views/parameter_table.h"

namespace gradblame {

struct Activity {
  // A cell that stands for several ranks or steps is kSome as soon as one of them differs.
  static constexpr char kNoBackward = '.', kNoGradient = '0', kSome = '1', kAll = '2';

  uint64_t last_step = 0, steps_per_column = 1;  // From step 1.
  std::vector<std::pair<int, int>> rows{};       // The first and last rank of each.
  std::vector<std::string> strips{};             // The different rows, one letter for each column.
  std::vector<std::vector<uint32_t>> maps{};     // The different maps, one strip for each row.
  std::vector<uint32_t> map_of{};                // By entry of the table.
};

Activity activity_of(const Job& job, const ParameterTable& table);

}  // namespace gradblame
