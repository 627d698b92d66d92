// Turns Python frames into interned stacks, and knows which objects are modules.
#pragma once

#include "runtime/python/interpreter.h"

#include <c10/util/flat_hash_map.h>

#include <array>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/core/session.h"
#include "runtime/core/sources.h"
#include "runtime/python/positions.h"

namespace gradblame::runtime::python {

class PythonStacks {
 public:
  StackId current(Session& session);

  // The stack of the call that builds `object`: the current one, less the object's own methods.
  StackId outside_of(Session& session, const PyObject* object);

  // `frames` run outermost first. Their lines are quoted, unless no op ran there.
  StackId intern(Session& session, std::span<const RawFrame> frames, bool ran_op = true);

  // The stack of a captured op: `frames` in place of the innermost `replaced` of the current ones.
  StackId in_region(Session& session, size_t replaced, std::span<const RawFrame> frames);

  void set_engine_folder(std::string folder) { engine_folder_ = std::move(folder); }

  // For the jump at `offset` of the running function, which is `code`.
  StackId at_branch(Session& session, PyCodeObject* code, int offset);
  uint32_t line_at(PyCodeObject* code, int offset) { return codes_[code].positions.of(code, offset).line; }

  // Ranks can part only in a function that leads to a collective, so of a library's these alone have their branches
  // observed.
  void note_collective(const Session& session, StackId stack);
  bool leads_to_collective(const PyCodeObject* code) const;
  bool take_new_ways_to_collectives() { return std::exchange(has_new_ways_, false); }

  // Addresses are reused, so both kinds of object are forgotten when they die.
  trace::ModuleId add_module(const PyObject* module);
  void forget_module(const PyObject* module);
  void forget_code(const PyCodeObject* code);

 private:
  struct InternedFrame {
    RawFrame frame;
    StackId stack;
    bool is_inside;  // Of the object that is its first argument.
  };

  struct KnownFrame {
    trace::FrameId id = 0;
    bool is_method = false, is_quoted = false, is_left_out = false, is_outlined = false;
  };

  struct KnownCode {
    ska::flat_hash_map<int, KnownFrame> frames;  // By offset.
    Positions positions;
    Sources::Version* source = nullptr;
    bool leads_to_collective = false;
  };

  // How a stack's innermost frame looked, and which stack was made next the last time. Steps repeat, and stacks are
  // numbered as they first appear, so following these reads memory in order, where a hash table would miss the cache.
  struct Forecast {
    RawFrame frame{};
    StackId caller = 0, next = 0;
    trace::ModuleId module = 0;
    uint32_t codes_forgotten = 0;
    bool is_method = false, is_inside = false;
  };

  bool is_inside(const RawFrame& frame, bool is_method) const;
  bool push_as_forecast(const RawFrame& frame, StackId caller);
  void push(Session& session, const RawFrame& frame, StackId caller, bool ran_op);
  KnownFrame& known_frame(Session& session, const RawFrame& frame, bool ran_op);
  std::span<RawFrame> walk();  // Outermost first, and until the next call.

  ska::flat_hash_map<const PyCodeObject*, KnownCode> codes_;
  ska::flat_hash_map<const PyObject*, trace::ModuleId> modules_;
  std::string engine_folder_;
  ska::flat_hash_set<StackId> collective_stacks_;
  bool has_new_ways_ = false;

  std::array<RawFrame, trace::kMaxStackDepth> walked_;
  // Successive ops share most of their stack, so only the frames that differ from the last one are looked up.
  std::vector<InternedFrame> last_;
  std::vector<Forecast> forecasts_{1};  // By stack.
  StackId latest_ = 0;
  uint32_t codes_forgotten_ = 0;
  std::vector<bool> is_alive_{false};  // By module.
  size_t quoted_ = 0;                  // How many of last_ are known to be quoted.
};

// Makes these the recorder's stacks. Needs the GIL.
void install_python_stacks();
void uninstall_python_stacks();

// Not torch's, Python's, gradblame's or an installed package's.
bool is_users_code(const Session& session, const PyCodeObject* code);
bool is_librarys_code(const Session& session, const PyCodeObject* code);  // An installed package's, other than those.

// Equal for code that is compiled from the same text, and differs once that has moved or names something else.
std::string fingerprint_of(const PyCodeObject* code);

// Reads a str without the GIL.
std::string utf8_of(PyObject* text);

}  // namespace gradblame::runtime::python
