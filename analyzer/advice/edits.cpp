#include "analyzer/advice/edits.h"

#include <set>

#include "analyzer/advice/carried_state.h"
#include "analyzer/advice/cut_edits.h"
#include "analyzer/advice/loop_edits.h"
#include "analyzer/advice/value_edits.h"
#include "analyzer/advice/write_edits.h"
#include "analyzer/causes/cuts.h"
#include "analyzer/graph/origins.h"
#include "analyzer/lore/api.h"
#include "analyzer/text/wording.h"

namespace gradblame {
namespace {

class Editor {
 public:
  Editor(const Process& process, const Finding& finding)
      : process_(process),
        finding_(finding),
        op_(process.event_at(finding.focus.cause)),
        site_(EditSite::at(process, finding.cause.site)) {}

  std::optional<Edit> edit() const {
    using enum CauseKind;
    const CauseKind cause = finding_.cause.kind;
    if (std::ranges::count(std::array{NeverCleared, LeakedGradient, GradientCleared, ClippedTooEarly, ClippedTooLate},
                           cause) > 0)
      return loop_edit_for(process_, finding_);
    if (cause == Branch && finding_.kind == FindingKind::UnusedParameter) return search_for_unused();
    if (cause == BufferBroadcast)
      return wrappers_option("broadcast_buffers", "False",
                             "the ranks' buffers then drift apart, unless they are constant");
    if (cause == InplaceOp || cause == ProtectedView ||
        (cause == Data && finding_.kind == FindingKind::InplaceModification))
      return write_out_of_place(process_, finding_, op_, site_.get());
    if (!site_) return std::nullopt;
    const syntax::Rewriter& code = site_->code();
    switch (cause) {
      case Detach:
      case Data:
      case LeftAutograd:
      case NoGrad:
        return remove_cut(process_, finding_, op_, *site_);
      case MadeLeaf:
        return write_without_graph(process_, finding_, op_, *site_);
      case RequiresGradOff:
        return freeze_before_wrapping();
      case InferenceMode:
        return finding_.kind == FindingKind::InferenceTensor ? without_inference_mode() : std::nullopt;
      case NotInOptimizer:
        return register_list();
      case NoCreateGraph:
        return site_->edit(code.set_keyword("create_graph", "True"), "the weights then also learn from this term");
      case ReentrantCheckpoint:
        return without_reentry();
      case WrapperBypassed:
        return site_->edit(code.drop_receiver(api::kWrapped), "every rank must then make this call");
      case EarlierBackward:
        return finding_.kind == FindingKind::GraphFreed ? detach_shared() : std::nullopt;
      case KeptTensor:
        return detach_kept();
      case BackwardOp:
      case ForwardOp:
      case FlatOp:
        return guard_op(process_, finding_, op_, *site_);
      default:
        return std::nullopt;
    }
  }

 private:
  std::string_view op_name() const { return short_op_name(process_.trace.text(op_.name)); }

  std::optional<Edit> without_reentry() const {
    if (site_->statement().value.call(api::kCheckpointing) == nullptr) return std::nullopt;
    return site_->edit(site_->code().set_keyword("use_reentrant", "False"),
                       finding_.kind == FindingKind::MarkedReadyTwice ? kProvedSafe : "the weights inside then learn");
  }

  std::unique_ptr<EditSite> wrappers_site() const {
    return process_.reducers.size() == 1
               ? EditSite::at(process_, process_.site(process_.reducers.begin()->second.built_at))
               : nullptr;
  }

  std::optional<Edit> wrappers_option(std::string_view option, std::string_view value, std::string doubt) const {
    const std::unique_ptr<EditSite> built = wrappers_site();
    return built ? built->edit(built->code().set_keyword(option, value), std::move(doubt)) : std::nullopt;
  }

  // Only where other steps or ranks do train them, so that the option hides nothing.
  std::optional<Edit> search_for_unused() const {
    if (!finding_.needs_search || (process_.reductions.back().flags & (flag::kStaticGraph | flag::kFindUnused)) != 0)
      return std::nullopt;
    return wrappers_option("find_unused_parameters", "True", kProvedSafe);
  }

  std::unique_ptr<EditSite> site_of(Role role) const {
    const auto found = std::ranges::find(finding_.story, role, &Evidence::role);
    return found != finding_.story.end() ? EditSite::at(process_, found->site) : nullptr;
  }

  // Only before any training, when moving it changes nothing but what the wrapper waits for.
  std::optional<Edit> freeze_before_wrapping() const {
    const std::unique_ptr<EditSite> wrapper = wrappers_site();
    if (!wrapper || finding_.kind != FindingKind::UnusedParameter || finding_.focus.backward != 0) return std::nullopt;
    const std::unique_ptr<EditSite> freeze = site_->in_block_of(*wrapper);
    if (!freeze || freeze->statement().first <= wrapper->statement().first || process_.wraps.empty())
      return std::nullopt;
    bool is_only_switch = true;
    process_.trace.visit_landmarks_of({Kind::RequiresGrad}, [&](Ordinal ordinal, const Event& event) {
      const Call call = process_.code.own_call(event.stack);
      if (ordinal > process_.wraps[0].ordinal &&
          (call.file_id != site_->frame().file_id || call.line != site_->frame().line))
        is_only_switch = false;
    });
    return freeze->move_above(
        wrapper->statement().first,
        is_only_switch ? kProvedSafe : "the wrapper does not average what is thawed after it was built");
  }

  std::optional<Edit> without_inference_mode() const {
    const std::unique_ptr<EditSite> block =
        EditSite::at(process_, site_of_switch(process_, op_.stack, static_cast<StackId>(op_.value)));
    return block && block->code().argument_of(api::kInferenceMode).empty()
               ? block->edit(block->code().rename_method(api::kInferenceMode, "no_grad"),
                             comes_from_weights(process_, finding_.focus.cause)
                                 ? "the weights that it comes from would still get no gradient through it"
                                 : kProvedSafe)
               : std::nullopt;
  }

  std::optional<Edit> register_list() const {
    const std::string library = site_->name_of_torch({api::kNn, api::kTorch});
    const std::optional<ParameterId> id = process_.parameter_named(finding_.parameters.at(0));
    const std::vector<syntax::Access>& targets = site_->statement().targets;
    if (library.empty() || !id || process_.parameters[*id].module == 0 || targets.size() != 1 ||
        targets[0].attributes.empty())
      return std::nullopt;
    // A ModuleList takes only modules, so each element must have built one, and nothing may be added later.
    std::set<StackId> built;
    for (const auto& [number, module] : process_.modules) {
      for (const Call& call : module.parent == 0 ? process_.code.own_calls(module.built_at) : std::vector<Call>()) {
        if (call.file_id == site_->frame().file_id && site_->outline().at(call.line) == &site_->statement())
          built.insert(call.stack);
      }
    }
    const auto extends_it = [&](const syntax::Statement& each) {
      const syntax::Invocation* call = each.value.call(api::kGrowingList);
      return (call != nullptr && call->receiver.last_name() == targets[0].last_name()) ||
             each.update.target.ends_with("." + targets[0].last_name());
    };
    const size_t elements = site_->code().calls_listed();
    if (elements == 0 || built.size() < elements || std::ranges::any_of(site_->outline().statements(), extends_it))
      return std::nullopt;
    return site_->edit(
        site_->code().wrap_assigned(library == api::kNn ? "nn.ModuleList({})" : "torch.nn.ModuleList({})", true),
        "these layers then train and enter the state_dict, which the list may be meant to prevent");
  }

  // A critic's loss takes in what the generator made, and is stepped before the generator's backward.
  std::optional<Edit> detach_shared() const {
    const std::unique_ptr<EditSite> made = site_of(Role::Made), taken = site_of(Role::Carried);
    if (!made || !taken || made->statement().targets.size() != 1)
      return detach_carried_state(process_, finding_, op_name(), *site_);
    return taken->edit(taken->code().detach_variable(made->statement().targets[0].variable),
                       "the first loss may be meant to train what made it");
  }

  // What it stores may go on to the loss from there.
  bool is_read_below(const syntax::Statement& store) const {
    const auto is_stored = [&](const syntax::Access& read) { return read.starts_with(store.targets[0]); };
    return !store.targets.empty() &&
           std::ranges::any_of(site_->outline().statements(), [&](const syntax::Statement& each) {
             return each.function == store.function && each.first > store.last &&
                    std::ranges::any_of(each.value.reads, is_stored);
           });
  }

  // No backward goes through a chain that grows, or it would meet a graph that is freed. The line's own op shows that
  // what is detached is a tensor.
  std::optional<Edit> detach_kept() const {
    constexpr const char* kMayBeNoTensor = "what is stored may not be a tensor";
    constexpr const char* kMayBeRead = "a loss may read it from there";
    if (finding_.cause.is_inferred)
      return site_->edit(site_->code().detach_only_use(finding_.kept_variable), kMayBeNoTensor);
    const syntax::Statement& statement = site_->statement();
    if (statement.targets.size() > 1 || (finding_.severity == Severity::Error && is_read_below(statement)))
      return std::nullopt;
    const bool is_chain =
        finding_.cause.site.location() == finding_.cause.site.stack.data() && site_->code().assigns_arithmetic();
    const bool keeps_graphs = std::ranges::any_of(
        process_.backwards, [](const Backward& each) { return (each.flags & flag::kKeepsGraph) != 0; });
    const char* doubt = finding_.severity == Severity::Warning && !keeps_graphs ? kProvedSafe : kMayBeRead;
    if (!statement.update.sign.empty()) return site_->edit(site_->code().wrap_right_side("{}.detach()"), doubt);
    if (!statement.parts.empty()) return std::nullopt;
    if (!statement.targets.empty())
      return site_->edit(site_->code().wrap_assigned("{}.detach()"), is_chain ? doubt : kMayBeRead);
    return site_->edit(site_->code().wrap_appended("{}.detach()"), kMayBeNoTensor);
  }

  const Process& process_;
  const Finding& finding_;
  Event op_;
  std::unique_ptr<EditSite> site_;
};

}  // namespace

std::optional<Edit> edit_for(const Process& process, const Finding& finding) { return Editor(process, finding).edit(); }

}  // namespace gradblame
