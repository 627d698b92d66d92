// Sketches each node's results.
#include "runtime/observers/identities.h"
#include "runtime/observers/light.h"
#include "runtime/observers/node_origins.h"
#include "runtime/snapshots/entries.h"
#include "runtime/snapshots/snapshots.h"

namespace gradblame::runtime::snapshots {

void note_derivatives(const torch::autograd::edge_list& edges, const torch::autograd::variable_list& gradients) {
  const compat::Node* node = torch::autograd::get_current_node().get();
  if (node == nullptr || &node->next_edges() != &edges || Light::skips_ops() || compat::is_tracing()) return;
  std::optional<SnapshotEntry> entry;
  with_session([&](Session& session) {
    auto& snapshot = session.table<Snapshot>();
    if (!sketches_ops(session) || snapshot.backwards == 0 || snapshot.derivatives >= kMostSketchedValues) return;
    entry = {.role = SnapshotRole::Derivative,
             .op = session.table<NodeOrigins>().op_of(*node),
             .sources = std::exchange(snapshot.gradients_for[node], {})};
  });
  for (size_t index = 0; entry && index < std::min(gradients.size(), edges.size()); ++index) {
    const compat::Node* receiver = edges[index].function.get();
    if (receiver == nullptr || !gradients[index].defined()) continue;
    OpenEntry open = sketch_of(*entry, dense_numbers_of(gradients[index].unsafeGetTensorImpl()));
    with_session([&](Session& session) {
      auto& snapshot = session.table<Snapshot>();
      const c10::TensorImpl* leaf = compat::leaf_of(*receiver);
      if (leaf != nullptr) open.entry.parameter = session.table<Identities>().describe(leaf).id;
      // An optimizer that steps inside backward has written the earlier ones out.
      std::erase_if(open.entry.sources, [&](uint32_t source) { return source >= snapshot.entries.size(); });
      snapshot.gradients_for[receiver].push_back(static_cast<uint32_t>(snapshot.entries.size()));
      snapshot.entries.push_back(std::move(open));
      ++snapshot.derivatives;
    });
  }
}

}  // namespace gradblame::runtime::snapshots
