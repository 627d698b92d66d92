// Prints a trace's events, for work on gradblame itself. The output is not a stable format.
#include <fmt/format.h>

#include <array>

#include "analyzer/model/process.h"
#include "cli/command.h"
#include "cli/output.h"
#include "trace/audit.h"
#include "trace/snapshot.h"
#include "viz/plain_text.h"

namespace gradblame::cli {
namespace {

constexpr std::array kKindNames = {
    "Op",         "Function",     "Adopted",    "RequiresGrad", "BackwardBegin", "BackwardEnd",    "Gradient",
    "StaleRead",  "Module",       "Child",      "Parameter",    "Buffer",        "Optimizer",      "Step",
    "Updated",    "World",        "Group",      "Collective",   "Payload",       "Wrap",           "Reducer",
    "Armed",      "Marked",       "Reduced",    "Unit",         "UnitState",     "UnitOutput",     "StandIn",
    "Failure",    "Exit",         "Unobserved", "Label",        "Branch",        "Members",        "Left",
    "Recomputed", "OldGraphs",    "Schedule",   "OpValues",     "LossValues",    "GradientValues", "WeightValues",
    "ValuesLag",  "Synchronized", "Moves",      "Changed",      "Rate",          "Audit",          "PiledGraphs",
    "Resumed",    "Surge",        "Snapshot"};
static_assert(kKindNames.size() == static_cast<size_t>(Kind::Unknown));

std::string operand_list(const Process& process, const std::vector<Operand>& operands) {
  std::string text;
  for (const Operand& operand : operands) {
    const Meaning* meaning = process.meaning(operand.id);
    text += meaning != nullptr && meaning->parameters.size() == 1
                ? " " + process.parameters[meaning->parameters[0]].name
                : fmt::format(" %{}", operand.id);
    text += fmt::format("{}{}{}", operand.has(Operand::kGradient) ? ".grad" : "",
                        operand.has(Operand::kRequiresGrad) ? "*" : "", operand.has(Operand::kWritten) ? "!" : "");
    if (operand.flags >= Operand::kZero) text += fmt::format("/{:x}", operand.flags >> Operand::kFlagBits);
  }
  return text;
}

// Without the sketches, as a dump is what people paste into a bug report.
void dump_audit(const Process& process, std::string_view payload) {
  constexpr std::array kRoleNames = {"Begin",   "End",         "Arrival", "State", "Write",  "Replace",   "Exchange",
                                     "Applied", "WeightWrite", "Read",    "Loss",  "Factor", "Reduction", "Unknown"};
  static_assert(kRoleNames.size() == static_cast<size_t>(trace::AuditRole::Unknown) + 1);
  for (const trace::AuditEntry& entry : trace::decode_audit(payload)) {
    const Call call = process.code.own_call(entry.stack);
    const std::string line =
        fmt::format("  before {} {} {}{} flags={:x} buffer={} from=({}) subject={} numbers={} {}:{}", entry.at,
                    kRoleNames.at(static_cast<size_t>(entry.role)), process.trace.text(entry.name),
                    entry.parameter != 0 ? operand_list(process, {{entry.parameter}}) : "", entry.flags, entry.buffer,
                    fmt::join(entry.sources, " "), entry.subject, entry.numbers.size(),
                    process.code.display_path(call.file), call.line);
    print(stdout, printable(line) + "\n");
  }
}

void dump_snapshot(const Process& process, std::string_view payload) {
  constexpr std::array kRoleNames = {"Weight", "Gradient", "Updated", "Frozen",     "Data",
                                     "Draw",   "Input",    "Result",  "Derivative", "Unknown"};
  static_assert(kRoleNames.size() == static_cast<size_t>(trace::SnapshotRole::Unknown) + 1);
  for (size_t index = 0; const trace::SnapshotEntry& entry : trace::decode_snapshot(payload)) {
    const std::string line =
        fmt::format("  {} {}{} flags={:x} op={} part={} count={} from=({}) numbers={}", index++,
                    kRoleNames.at(static_cast<size_t>(entry.role)),
                    entry.parameter != 0 ? operand_list(process, {{entry.parameter}}) : "", entry.flags, entry.op,
                    entry.part, entry.count, fmt::join(entry.sources, " "), entry.numbers.size());
    print(stdout, printable(line) + "\n");
  }
}

void dump(const std::string& file) {
  const Process process(trace::Trace::open(file), file);
  process.trace.visit(1, process.trace.end(), [&](Ordinal ordinal, const Event& event) {
    const Call call = process.code.own_call(event.stack);
    const std::string line =
        fmt::format("{} {} {}{} flags={:x} subject={} value={} other={} ({} ) -> ({} ) {}:{}", ordinal,
                    kKindNames.at(static_cast<size_t>(event.kind)), process.trace.text(event.name),
                    event.detail != 0 ? fmt::format(" {}", process.trace.text(event.detail)) : "", event.flags,
                    event.subject, event.value, event.other, operand_list(process, event.inputs),
                    operand_list(process, event.outputs), process.code.display_path(call.file), call.line);
    print(stdout, printable(line) + "\n");
    if (event.kind == Kind::Audit) dump_audit(process, process.trace.payload_at(ordinal));
    if (event.kind == Kind::Snapshot) dump_snapshot(process, process.trace.payload_at(ordinal));
  });
}

class DumpCommand : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.text("file", "FILE", file_, "One process's trace");
    arguments.require("file");
  }

  int execute() override {
    dump(file_);
    return 0;
  }

 private:
  std::string file_;
};

const bool kDumpAdded = add_command<DumpCommand>({-1, "dump", "Print the events of one trace file", ""});

}  // namespace
}  // namespace gradblame::cli
