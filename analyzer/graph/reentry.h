// A number that leaves torch (item, tolist, numpy) carries no identity. Whether it was only logged or came back into
// the loss is read from the outline, by following the variables that it is assigned to.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "analyzer/graph/value_graph.h"

namespace gradblame {

struct Reentry {
  NodeId node = kNone;    // The first op that takes the number in and leads to a loss.
  bool is_guess = false;  // The source does not show it, but a tensor is made from numbers right after the exit.
};

// Is asked and told from the last op to the first.
class Reentries {
 public:
  explicit Reentries(const ValueGraph& graph) : graph_(graph) {}

  void add_candidate(NodeId leads_to_loss);
  Reentry after(NodeId exit);

  // The statements that see a number from one exit.
  struct Reach {
    struct Span {
      trace::StringId file = 0;
      uint32_t first = 0, last = 0;
      StackId own_call = 0;  // The call that the exit itself lies in.
    };
    std::vector<Span> spans{};
    std::set<std::string> attributes{};

    bool is_read_by(const syntax::Access& read) const;
  };

 private:
  struct Search {
    Reach reach{};
    size_t searched = 0;  // Candidates.
    NodeId found = kNone;
    std::map<StackId, bool> sees{};
  };

  const ValueGraph& graph_;
  std::vector<NodeId> candidates_;
  std::map<StackId, Search> searches_;
};

}  // namespace gradblame
