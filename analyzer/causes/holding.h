// What is known of a value in the program, as far as it bears on keeping a graph.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace gradblame {

enum class HoldsGraph : uint8_t { No, Perhaps, Yes };

// As it is made, it stands for something from before the step.
struct Holding {
  HoldsGraph graph = HoldsGraph::No;
  bool is_container = false;  // It is no tensor, and may have some inside.
  bool is_fresh = false;      // It was made in this step, so what is put into it goes when it does.
  bool is_one_of_many = false;
  std::string label{};  // As a part.
  std::vector<Holding> parts{};

  static Holding tensor(bool has_graph) { return {.graph = has_graph ? HoldsGraph::Yes : HoldsGraph::No}; }
  static Holding container() { return {.is_container = true, .is_fresh = true}; }

  bool holds() const { return graph != HoldsGraph::No; }
  bool is_tensor() const { return holds() && !is_container; }

  void put(Holding part, const std::string& under = {});
  Holding part(const std::string& key) const;  // Any of them, if that is empty.
  Holding or_else(const Holding& other) const;
  Holding in_doubt() const;
};

using Holdings = std::map<std::string, Holding>;

}  // namespace gradblame
