// A graph to be drawn, as plain values. It says what is shown; viz/ says how.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "analyzer/report/finding.h"

namespace gradblame {

inline constexpr size_t kNoCluster = SIZE_MAX;

struct Box {
  enum class Shape : uint8_t { Ops, Module, Repeat, Parameter, Loss };
  enum class Tone : uint8_t {
    Plain,
    Live,     // Gradient passes through it.
    Quiet,    // None does.
    Harmed,   // It holds parameters that the finding is about.
    Witness,  // Another place in the finding's story.
    Cause,
  };

  Shape shape = Shape::Ops;
  Tone tone = Tone::Plain;
  std::string tag{};  // Its part in the story: "CUT · train.py:32", "3 NEEDED".
  std::string title{};
  std::string detail{};  // May have several lines.
  std::string status{};  // "no gradient"
  bool quotes_source = false;
  std::string expression{};  // Shown in place of the whole line.
  std::shared_ptr<const Site> site{};
  size_t cluster = kNoCluster;
  std::string module{};             // The path of the module, or of the first of several.
  std::vector<uint32_t> unfolds{};  // The parts of the Flow to open to see inside it.
  size_t unfolded = 0;              // Among several pictures, the one that shows its inside; 0 if none does.

  bool is_round() const { return shape == Shape::Parameter || shape == Shape::Loss; }
};

struct Arrow {
  enum class Type : uint8_t {
    Plain,
    Live,   // Values flow along it, and gradient flows back.
    Dead,   // Only values do.
    Cut,    // Where the finding says that gradient stops.
    Story,  // No flow: one thing led to the other.
  };

  size_t from = 0, to = 0;
  Type type = Type::Plain;
  std::string label{};
};

struct Cluster {
  std::string title;
  size_t parent = kNoCluster;  // An earlier one.
};

struct Picture {
  std::string title{}, subtitle{};
  std::vector<Box> boxes{};
  std::vector<Arrow> arrows{};
  std::vector<Cluster> clusters{};
};

}  // namespace gradblame
