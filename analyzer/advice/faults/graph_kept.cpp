#include "analyzer/advice/faults/graph_kept.h"

#include <fmt/core.h>

#include "analyzer/model/terms.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

bool is_store_sure(const std::vector<GraphStore>& stores) { return stores.size() == 1 && !stores[0].is_guess; }

Cause blame_likeliest_store(const std::vector<GraphStore>& stores) {
  const char* label = stores[0].is_handed_on  ? "This hands a tensor with its graph to code that may keep it"
                      : is_store_sure(stores) ? "This stores a tensor together with its graph"
                                              : "This may store a tensor together with its graph";
  return {.kind = CauseKind::KeptTensor, .label = label, .site = stores[0].site, .is_inferred = true};
}

}  // namespace

Finding describe(const GrowingGraphs& fault) {
  Finding finding{
      .kind = FindingKind::GraphKept,
      .severity = Severity::Warning,
      .message = fault.are_dropped || fault.begins_late
                     ? fmt::format("the graphs of at least {} were in memory at once",
                                   counted(fault.last_step - fault.first_step, "step"))
                     : fmt::format("after {}, the graph of each was still in memory", counted(fault.last_step, "step")),
      .context = fault.are_dropped ? "Nothing is raised, but memory grows in every step until they are all dropped."
                                   : "Nothing is raised, but memory grows in every step.",
      .step = fault.begins_late ? fault.first_step : 0,
      .cause = {.label = "The line that keeps them was not seen"},
      .fixes = {"keep only .item() or .detach() of a tensor that outlives its step"}};
  if (fault.chain) {
    finding.cause = {CauseKind::KeptTensor, "This joins each step's graph to those of all before", *fault.chain};
    finding.fixes = {"take .detach() of this step's value before it goes in here"};
  } else if (!fault.stores.empty()) {
    finding.cause = blame_likeliest_store(fault.stores);
    finding.fixes = {"store its .item() or .detach()"};
    if (is_store_sure(fault.stores)) finding.kept_variable = fault.stores[0].variable;
    for (const GraphStore& other : std::span(fault.stores).subspan(1))
      finding.story.push_back({Role::Carried, "This may keep one too", other.site});
  }
  return finding;
}

Finding describe(const Process& process, const UnusedPile& fault) {
  const Site called = process.site(fault.model_called_at);
  const size_t next = fault.pile.next_backward;
  Finding finding{.kind = FindingKind::GraphKept,
                  .severity = Severity::Warning,
                  .message = fmt::format("the graphs of at least {} were in memory at once, and no backward used them",
                                         counted(fault.pile.graphs, "call")),
                  .context = "Nothing is raised, but memory grows with every call.",
                  .step = next > 0 ? process.backwards[next - 1].step : 0,
                  .cause = {CauseKind::KeptTensor, "This runs with grad mode on, and its results are kept", called},
                  .fixes = {say(process, "run the call at {0} under {no_grad}; eval() does not switch gradients off",
                                {called.brief()})},
                  .has_no_edit = true};
  if (!fault.chain && !is_store_sure(fault.stores)) return finding;
  if (fault.chain && fault.chain->is_on_line_of(called)) {
    finding.fixes[0] = say(process, "call the model under {no_grad}; eval() does not switch gradients off");
  } else {
    finding.story = {{Role::Made, "They are built here, as grad mode is on", called}};
  }
  finding.cause =
      fault.chain ? Cause{CauseKind::KeptTensor, "This joins each call's graph to those of all before", *fault.chain}
                  : blame_likeliest_store(fault.stores);
  finding.fixes.emplace_back("or keep only .detach() of what outlives the call");
  return finding;
}

Finding describe(const Process& process, const CopiedGraph& fault) {
  const Site copied = process.site(fault.copied_at);
  const char* label = fault.is_computed_weight ? "This call computes a weight anew, which the module then keeps"
                                               : "The tensor is kept here";
  return {.kind = FindingKind::GraphKept,
          .message = fmt::format("what is copied at {} holds a tensor with a graph", copied.brief()),
          .context = "PyTorch stopped there, because it copies and pickles only leaves.",
          .step = process.step_count,
          .cause = fault.kept_at ? Cause{CauseKind::KeptTensor, label, *fault.kept_at}
                                 : Cause{.label = "The op that made the tensor was not seen"},
          .story = {{Role::Failed, "and the copy meets it here", copied}},
          .fixes = {fault.is_computed_weight
                        ? "use the form in torch.nn.utils.parametrizations, which keeps no computed weight"
                        : "store its .detach()",
                    "or copy the model's state_dict() in place of the model"}};
}

}  // namespace gradblame
