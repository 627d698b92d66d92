#include "analyzer/model/curves.h"

#include <fmt/core.h>

#include <cmath>

#include "analyzer/model/job.h"

namespace gradblame {
namespace {

struct Mean {
  double sum = 0;
  uint32_t count = 0;

  void add(double number) {
    sum += number;
    ++count;
  }
  double value() const { return sum / count; }
};

// Of the ranks on which an optimizer holds the same parameters. Pipeline stages hold different ones.
struct SquaredNorms {
  Mean before, applied;
  bool is_from_clip = false;
};

class CurveBuilder {
 public:
  CurveBuilder(const Process& process, const std::vector<size_t>& steps) : curve_{.process = &process} {
    curve_.points.reserve(steps.size());
    numbers_.reserve(steps.size());
    for (const size_t index : steps) {
      const Step step = process.steps[index];
      curve_.points.push_back({process.own_count(step.step), process.steps.from(index)});
      numbers_.push_back(step.number);
    }
    losses_.resize(curve_.points.size());
  }

  void begin_rank(const Process& process, uint32_t optimizer) {
    const std::string held = join(process.names(process.list(process.optimizers.at(optimizer).held)), " ");
    stage_ = &stages_.try_emplace(held, curve_.points.size()).first->second;
  }

  void add(const trace::StepNumbers& numbers) {
    if (next_ >= numbers_.size() || numbers_[next_] != numbers.step)
      next_ = static_cast<size_t>(std::ranges::lower_bound(numbers_, numbers.step) - numbers_.begin());
    if (next_ == numbers_.size() || numbers_[next_] != numbers.step) return;
    const size_t index = next_++;
    CurvePoint* point = &curve_.points[index];
    if (numbers.loss) losses_[index].add(*numbers.loss);
    if (numbers.rate && (!point->rate || *numbers.rate > *point->rate)) point->rate = numbers.rate;
    if (!numbers.norm) return;
    SquaredNorms& squares = (*stage_)[index];
    squares.before.add(std::pow(*numbers.norm, 2));
    squares.applied.add(std::pow(numbers.clipped_norm.value_or(*numbers.norm), 2));
    squares.is_from_clip = numbers.is_from_clip;
  }

  Curve finish(std::string label) && {
    for (size_t index = 0; index < curve_.points.size(); ++index) {
      if (losses_[index].count > 0) curve_.points[index].loss = static_cast<float>(losses_[index].value());
      join_stages(index);
    }
    std::erase_if(curve_.points, [](const CurvePoint& each) { return !each.loss && !each.norm && !each.rate; });
    curve_.optimizer = std::move(label);
    return std::move(curve_);
  }

 private:
  void join_stages(size_t index) {
    CurvePoint& point = curve_.points[index];
    double before = 0, applied = 0;
    for (const auto& [held, stage] : stages_) {
      const SquaredNorms& squares = stage[index];
      // A clipping that spans the stages has given each of them the norm of the whole.
      if (squares.before.count == 0 || (squares.is_from_clip && point.norm && squares.before.value() == before))
        continue;
      before += squares.before.value();
      applied += squares.applied.value();
      point.norm = static_cast<float>(std::sqrt(before));
      point.is_from_clip = squares.is_from_clip;
    }
    if (applied != before && !(std::isnan(applied) && std::isnan(before)))
      point.clipped_norm = static_cast<float>(std::sqrt(applied));
  }

  Curve curve_;
  std::vector<uint32_t> numbers_;  // By point: Step::number.
  size_t next_ = 0;                // The point that is likely to come next.
  std::vector<Mean> losses_;
  std::map<std::string, std::vector<SquaredNorms>> stages_;
  std::vector<SquaredNorms>* stage_ = nullptr;
};

using StepsByOptimizer = std::unordered_map<uint32_t, std::vector<size_t>>;

StepsByOptimizer steps_by_optimizer(const Process& process) {
  StepsByOptimizer found;
  for (size_t index = 0; index < process.steps.size(); ++index) found[process.steps[index].optimizer].push_back(index);
  return found;
}

}  // namespace

std::vector<Curve> join_curves(const Job& job) {
  std::map<std::pair<size_t, std::string_view>, CurveBuilder> builders;
  for (const auto& process : job.processes) {
    std::unordered_map<uint32_t, CurveBuilder*> own;
    StepsByOptimizer steps;
    process->trace.visit_step_numbers([&](const trace::StepNumbers& numbers) {
      const auto optimizer = process->optimizers.find(numbers.optimizer);
      if (optimizer == process->optimizers.end()) return;
      CurveBuilder*& builder = own[numbers.optimizer];
      if (builder == nullptr) {
        const std::pair key(optimizer->second.order, optimizer->second.type);
        if (!builders.contains(key)) {
          if (steps.empty()) steps = steps_by_optimizer(*process);
          builders.try_emplace(key, *process, steps[numbers.optimizer]);
        }
        builder = &builders.at(key);
        builder->begin_rank(*process, numbers.optimizer);
      }
      builder->add(numbers);
    });
  }
  std::vector<Curve> curves;
  std::map<std::string_view, int> of_kind;
  for (auto& [key, builder] : builders) {
    const int place = ++of_kind[key.second];
    curves.push_back(
        std::move(builder).finish(place == 1 ? std::string(key.second) : fmt::format("{} {}", key.second, place)));
  }
  std::erase_if(curves, [](const Curve& each) { return each.points.empty(); });
  return curves;
}

}  // namespace gradblame
