// Goes through the statements of one of the user's functions, and knows of each value whether it holds a graph.
// step_walk.cpp has the statements, and step_walk_values.cpp their expressions.
#pragma once

#include <optional>

#include "analyzer/causes/activations.h"
#include "analyzer/causes/holding.h"
#include "analyzer/causes/store_list.h"

namespace gradblame {

// What the functions of a step share.
struct WalkedStep {
  const Code& code;
  const Activations& activations;
  // The activations that last for many steps, and the first and last of their lines that run in each.
  std::map<size_t, std::pair<uint32_t, uint32_t>> lasting{};
  std::map<size_t, Holdings> lasting_variables{};
  std::optional<size_t> stepping{};  // The activation that they call for each step, if there is one.
  Holdings attributes{};             // By their own names, as one object has another name in each function.
  std::map<size_t, Holding> results{};
  StoreList stores{};
};

class StepWalk {
 public:
  // Returns what the function does. Without `call`, it is not known what it was given.
  static Holding run(WalkedStep& step, size_t activation, const syntax::Makeup* call = nullptr,
                     const std::vector<Holding>& given = {});

 private:
  using Makeup = syntax::Makeup;

  // A block under a condition, in which no op shows that it ran.
  struct UnseenBlock {
    size_t header;
    Holdings variables, attributes;  // As they were before it.
  };

  StepWalk(WalkedStep& step, size_t activation);

  void bind_parameters(const Makeup* call, const std::vector<Holding>& given);
  void walk_body();
  bool is_unseen(const syntax::Statement& header) const;
  void leave_unseen_block();
  void merge_into(Holdings& now, const Holdings& before, bool outlive_step);
  void walk_statement();
  void walk_assignment();
  void assign(const Makeup& place, const Holding& value);
  void assign_each(const Makeup& target, const Makeup& source);
  void put_into(const Makeup& container, bool is_fresh, const Holding& value, StoreGrounds grounds,
                const std::string& key = {});
  bool may_be_made_unseen(const Makeup& container) const;
  void add_store(const Makeup& container, const Holding& value, StoreGrounds grounds);
  void find_stored_variables(const Makeup& value, std::vector<std::string>& found);

  Holding value_of(const Makeup& value);
  Holding part_of(const Makeup& part);
  Holding collected(const Makeup& value);
  Holding defined(const syntax::Statement& function);
  Holding comprehended(const Makeup& value);
  Holding operated(const Makeup& value);
  Holding called(const Makeup& call);
  Holding called_without_op(const Makeup& call, const std::vector<Holding>& given);
  Holding measured();
  bool has_unexplained_ops(const Makeup& call) const;
  bool is_whole_statement(const Makeup& call) const;
  bool is_called_by_name(size_t callee) const;
  static const std::string& last_name_in(const Makeup& place);

  WalkedStep& step_;
  const Activation& activation_;
  const syntax::Outline& outline_;
  size_t index_;
  bool is_lasting_;
  Holdings variables_;
  std::optional<Holding> result_;
  std::vector<UnseenBlock> unseen_;
  const syntax::Statement* statement_ = nullptr;
  const StatementRun* run_ = nullptr;
};

}  // namespace gradblame
