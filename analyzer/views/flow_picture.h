// Labels the boxes of a folded Flow, and adds what a finding says of them.
#pragma once

#include "analyzer/views/folding.h"
#include "analyzer/views/picture.h"

namespace gradblame {

// Whether the finding is that gradient did not arrive, and not that something went wrong with it.
bool is_about_lost_gradient(const Finding& finding);

Box cause_box(const Finding& finding);

class FlowPainter {
 public:
  // `finding` may be null.
  FlowPainter(const Flow& flow, const Flow::Request& request, const Finding* finding)
      : flow_(flow), request_(request), finding_(finding) {}

  Picture paint(const Folding& folding);

 private:
  struct Sum;

  std::shared_ptr<const Site> site(StackId stack);
  size_t cluster_of(PartId scope);
  std::string relative(const std::string& path, PartId scope) const;
  std::vector<std::string> folded_names(const std::set<ParameterId>& parameters, PartId scope);
  void describe_modules(const Folding::Bundle& bundle, Box& box) const;
  void describe_ops(const Folding::Bundle& bundle, Box& box);
  void describe_state(const Sum& sum, Box& box) const;
  void describe_role(const Sum& sum, Box& box);
  size_t add_bundle(const Folding::Bundle& bundle);
  void add_unread(const Part& part);
  void add_blame();
  void add_story_arrow(size_t from, size_t to);

  const Flow& flow_;
  const Flow::Request& request_;
  const Finding* finding_;
  std::map<StackId, std::shared_ptr<const Site>> sites_;

  // Of the picture that is being painted.
  Picture picture_;
  std::map<PartId, size_t> clusters_;
  std::optional<size_t> cause_, victim_, loss_;
  size_t skipped_in_ = kNoCluster;  // Where a branch left parameters unread.
};

}  // namespace gradblame
