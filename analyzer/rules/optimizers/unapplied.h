// Explains why no optimizer holds a parameter that gets gradients.
#pragma once

#include "analyzer/advice/faults/unapplied.h"
#include "analyzer/causes/copies.h"
#include "analyzer/graph/value_graph.h"

namespace gradblame {

class UnappliedExplainer {
 public:
  explicit UnappliedExplainer(const Process& process)
      : process_(process), switches_(process.switches_before(process.trace.end())) {}

  // Nothing if another kind of finding tells the story better.
  std::vector<Finding> explain(ParameterId id);

 private:
  const Process& process_;
  std::map<ParameterId, Switch> switches_;
  size_t backward_ = kNone;  // The one that the graph and the reads are of.
  std::optional<ValueGraph> graph_;
  std::vector<StackId> reads_;
  RepeatedCopies copies_{process_};
};

}  // namespace gradblame
