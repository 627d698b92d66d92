#include "analyzer/advice/loop_edits.h"

#include "analyzer/advice/edit_site.h"
#include "analyzer/advice/gradient_users.h"
#include "analyzer/lore/api.h"
#include "analyzer/lore/ops.h"

namespace gradblame {
namespace {

using syntax::Statement;

bool overlap(const Process& process, ListId one, ListId other) {
  const ParameterList& list = process.list(one);
  const std::set<ParameterId> members(list.begin(), list.end());
  return std::ranges::any_of(process.list(other), [&](ParameterId id) { return members.contains(id); });
}

// One optimizer's last whole turn: from its last step but one to its last.
class LoopEditor {
 public:
  LoopEditor(const Process& process, const Finding& finding, const Step& previous, const Step& step)
      : process_(process), finding_(finding), previous_(previous), step_(step), step_site_(site_of(step.stack)) {
    for (auto each = std::ranges::upper_bound(process.backwards, previous.ordinal, {}, &Backward::begin);
         each != process.backwards.end() && each->begin < step.ordinal; ++each) {
      if (each->accumulates() && overlap(process, each->reached, step.trainable)) backwards_.push_back(each.pin());
    }
  }

  std::optional<Edit> edit() const {
    if (backwards_.empty() || !step_site_ || !step_site_->has_its_lines_to_itself() || optimizer().empty() ||
        (is_scaled() && process_.scaler_updates == 0) ||
        process_.code.has_frame(backwards_.back()->stack, FrameRole::Optimizer))
      return std::nullopt;
    switch (finding_.cause.kind) {
      case CauseKind::NeverCleared:
        if (std::optional<Edit> above = clear_above_backward()) return above;
        return clear_below_step();
      case CauseKind::LeakedGradient:
        return clear_above_backward();
      case CauseKind::GradientCleared:
        return step_in_time();
      default:
        return clip_in_time();
    }
  }

 private:
  std::unique_ptr<EditSite> site_of(StackId stack) const { return EditSite::at(process_, process_.site(stack)); }
  bool is_scaled() const { return !step_site_->code().argument_of(api::kStep).empty(); }

  // With the dot: `opt.` of `opt.step()` or of `scaler.step(opt)`.
  std::string optimizer() const {
    return is_scaled() ? step_site_->code().argument_of(api::kStep) + "." : step_site_->code().receiver_of(api::kStep);
  }

  const char* doubt_of_sharing() const {
    const bool is_shared = std::ranges::any_of(process_.steps, [&](const Step& each) {
      return each.ordinal > previous_.ordinal && each.optimizer != step_.optimizer &&
             overlap(process_, each.trainable, step_.trainable);
    });
    return is_shared ? "another optimizer applies some of the same gradients" : kProvedSafe;
  }

  // The optimizer's own backwards are those that no other optimizer steps on before the last of them.
  size_t first_own_backward() const {
    const Ordinal other_step =
        std::prev(std::ranges::lower_bound(process_.steps, backwards_.back()->begin, {}, &Step::ordinal))->ordinal;
    return static_cast<size_t>(std::ranges::upper_bound(backwards_, other_step, {}, &Backward::begin) -
                               backwards_.begin());
  }

  // Whatever reads the gradients after the step still finds them. In the step's own block the two run equally often.
  std::optional<Edit> clear_above_backward() const {
    const size_t first = first_own_backward();
    const std::unique_ptr<EditSite> backward = site_of(backwards_[first]->stack);
    const auto is_first_line = [&](const Backward* each) {
      return is_same_line(process_.code, each->stack, backwards_[first]->stack);
    };
    if (!backward || !backward->shares_block_with(*step_site_) || !backward->has_its_lines_to_itself() ||
        backward->statement().first > step_site_->statement().first ||
        std::ranges::count_if(backwards_, is_first_line) > 1 || is_optimizer_bound_below(backward->statement()))
      return std::nullopt;
    const bool drops_only_leak = first == 0 || (first == 1 && finding_.cause.kind == CauseKind::LeakedGradient);
    const char* doubt = !drops_only_leak ? "the gradients of the backward passes before this one are dropped"
                        : may_skip_step(backward->statement())
                            ? "the loop may add up the gradients of several rounds for one step"
                        : leaves_some_none() ? "what reads a .grad finds None where a step does not use the parameter"
                                             : doubt_of_sharing();
    return backward->edit({backward->line_above(optimizer() + "zero_grad()")}, doubt);
  }

  bool is_optimizer_bound_below(const Statement& backward) const {
    const Statement& step = step_site_->statement();
    return std::ranges::any_of(step_site_->outline().statements(), [&](const Statement& each) {
      const auto is_read = [&](const syntax::Access& target) {
        return target.is_plain() && step.value.reads_variable({target.variable});
      };
      return each.first > backward.first && each.first < step.first && std::ranges::any_of(each.targets, is_read);
    });
  }

  bool may_skip_step(const Statement& backward) const {
    return std::ranges::any_of(step_site_->outline().statements(), [&](const Statement& each) {
      return each.first > backward.first && each.first < step_site_->statement().first &&
             each.is({Statement::Type::Continue, Statement::Type::Return});
    });
  }

  bool leaves_some_none() const {
    const auto misses_some = [&](const Backward& each) {
      return each.stack == backwards_.back()->stack &&
             process_.list(each.reached).size() != process_.list(backwards_.back()->reached).size();
    };
    return std::ranges::any_of(process_.backwards, misses_some) &&
           !readers_between(previous_.ordinal, process_.trace.end()).empty();
  }

  // The ops on this optimizer's gradients, other than its own.
  std::vector<GradientUse> readers_between(Ordinal first, Ordinal last) const {
    std::vector<GradientUse> found = gradient_uses(process_, first, last, process_.list(step_.trainable));
    std::erase_if(found, [&](const GradientUse& use) { return is_same_line(process_.code, use.stack, step_.stack); });
    return found;
  }

  // Below the last statement that still reads the gradients, which must stand in the step's block.
  std::optional<Edit> clear_below_step() const {
    std::vector<GradientUse> readers = readers_between(previous_.ordinal, backwards_.front()->begin);
    const uint32_t last = process_.backward_before(process_.trace.end());
    if (process_.backwards[last].begin < step_.ordinal)
      std::ranges::move(readers_between(step_.ordinal, process_.trace.end()), std::back_inserter(readers));
    LineChange clearing = step_site_->line_below(optimizer() + "zero_grad()");
    for (const GradientUse& reader : readers) {
      const uint32_t end = step_site_->end_of_sibling_running(reader.stack);
      if (end < step_site_->statement().first) return std::nullopt;
      clearing.line = std::max(clearing.line, end + 1);
    }
    // A line that logs only now and then may not have run yet.
    const bool may_read_later = std::ranges::any_of(step_site_->outline().statements(), [&](const Statement& each) {
      return each.first >= clearing.line && each.value.reads_attribute({api::kGrad});
    });
    if (may_read_later) return std::nullopt;
    return step_site_->edit({clearing}, first_own_backward() > 0
                                            ? "another optimizer's backward also adds to these gradients"
                                            : doubt_of_sharing());
  }

  // The step goes after backward and all that works on its gradients, and before the call that clears them.
  std::optional<Edit> step_in_time() const {
    constexpr const char* kDoubt = "the weights then move, which they did not";
    const Statement& step = step_site_->statement();
    const syntax::Outline& outline = step_site_->outline();
    const std::unique_ptr<EditSite> backward = site_of(backwards_.back()->stack);
    if (backward && backward->shares_block_with(*step_site_) && backward->statement().first > step.first) {
      uint32_t end = backward->statement().last;
      for (const GradientUse& use : readers_between(backwards_.back()->end, step_.ordinal)) {
        if (ops::has(use.op, ops::Zeroes)) break;
        const uint32_t own_end = step_site_->end_of_sibling_running(use.stack);
        if (own_end == 0) return std::nullopt;
        end = std::max(end, own_end);
      }
      return is_scaled() ? std::nullopt : step_site_->move_above(end + 1, kDoubt);
    }
    // Whatever stands between the two, such as clipping, belongs before the step.
    if (step.previous == Statement::kNone || outline[step.previous].value.call({api::kZeroGrad}) == nullptr)
      return std::nullopt;
    return step_site_->move_above(outline[step.previous].first, kDoubt);
  }

  std::optional<Edit> clip_in_time() const {
    constexpr const char* kDoubt = "the limit then bounds each step, and it has never been tried";
    const std::unique_ptr<EditSite> call = EditSite::at(process_, finding_.cause.site);
    const std::unique_ptr<EditSite> backward = site_of(backwards_.back()->stack);
    if (!call) return std::nullopt;
    const std::unique_ptr<EditSite> clip = call->in_block_of(*step_site_);
    const uint32_t line = call->statement().first;
    if (!clip) {
      const std::unique_ptr<EditSite> early = backward ? call->in_block_of(*backward) : nullptr;
      return early && backwards_.size() == 1 && process_.scaler_updates == 0 && line < backward->statement().first
                 ? early->move_above(backward->statement().last + 1, kDoubt)
                 : std::nullopt;
    }
    if (!is_scaled()) return clip->move_above(step_site_->statement().first, kDoubt);
    // A second unscale_() before the step raises.
    const auto unscales = [](const GradientUse& use) { return ops::has(use.op, ops::Unscales); };
    if (!backward || backward->statement().first > line || line > step_site_->statement().first ||
        std::ranges::any_of(readers_between(backwards_.back()->end, step_.ordinal), unscales))
      return std::nullopt;
    const syntax::Rewriter& step = step_site_->code();
    return clip->edit(
        {clip->line_above(step.receiver_of(api::kStep) + "unscale_(" + step.argument_of(api::kStep) + ")")},
        "the steps then grow by up to the scaler's factor");
  }

  const Process& process_;
  const Finding& finding_;
  Step previous_, step_;
  std::unique_ptr<EditSite> step_site_;
  std::vector<const Backward*> backwards_;
};

}  // namespace

std::optional<Edit> loop_edit_for(const Process& process, const Finding& finding) {
  const std::optional<ParameterId> id =
      finding.parameters.empty() ? std::nullopt : process.parameter_named(finding.parameters[0]);
  std::optional<Step> later;
  for (auto step = process.steps.rbegin(); step != process.steps.rend(); ++step) {
    if (later && step->optimizer == later->optimizer) {
      if (process.has_ops_in(step->step) && process.has_ops_in(later->step))
        return LoopEditor(process, finding, *step, *later).edit();
      later = *step;
    }
    const bool is_its = id ? has_parameter(process.list(step->trainable), *id) : process.optimizers.size() == 1;
    if (!later && is_its) later = *step;
  }
  return std::nullopt;
}

}  // namespace gradblame
