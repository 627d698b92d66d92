// What the tests of the trace format share.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "trace/reader.h"

namespace gradblame::trace::fixtures {

class ScratchFolder {
 public:
  ScratchFolder() : path_((std::filesystem::temp_directory_path() / "gradblame-XXXXXX").string()) {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot create " + path_);
  }
  ~ScratchFolder() { std::filesystem::remove_all(path_); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::string& path() const { return path_; }
  std::string first_trace() const { return path_ + "/process-1.gbt"; }

 private:
  std::string path_;
};

inline std::string bytes_of(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

// An endless run of training steps. `variety` is the share of ops that differ from step to step.
class Steps {
 public:
  static constexpr uint64_t kLength = 200;

  Steps(unsigned seed, double variety) : chance_(seed), varies_(variety) {}

  Event next() {
    const uint64_t place = count_++ % kLength;
    if (place == kLength - 1) return {.kind = Kind::Step, .subject = 1};
    const Operand weight{1 + place % 7, Operand::kLasting}, previous{newest_, Operand::kFloating};
    return {.value = varies_(chance_) ? chance_() : place,
            .inputs = {previous, weight},
            .outputs = {{++newest_, Operand::kRequiresGrad}}};
  }

 private:
  std::mt19937_64 chance_;
  std::bernoulli_distribution varies_;
  uint64_t count_ = 0;
  TensorId newest_ = 10;
};

// How many events the trace holds, or -1 if one is not what `steps` gives at its ordinal.
inline int64_t count_matching(const Trace& trace, Steps steps) {
  int64_t count = 0;
  bool same = true;
  Ordinal next = 1;
  trace.visit(1, trace.end(), [&](Ordinal ordinal, const Event& event) {
    for (; next < ordinal; ++next) steps.next();
    same = same && event == steps.next();
    ++next;
    ++count;
  });
  return same ? count : -1;
}

}  // namespace gradblame::trace::fixtures
