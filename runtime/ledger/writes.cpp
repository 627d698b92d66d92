// Follows the ops that write to a buffer, or make another of it.
#include "runtime/core/stacks.h"
#include "runtime/ledger/journal.h"
#include "runtime/ledger/ledger.h"
#include "runtime/observers/observers.h"

namespace gradblame::runtime::ledger {
namespace {

constexpr size_t kMostSources = 2;

struct Argument {
  const c10::TensorImpl* numbers;
  size_t place;  // In its list. A foreach op works on each place by itself.
  bool is_written;
};

struct BufferArgument {
  Buffer buffer;
  size_t place;
};
using Source = BufferArgument;
using Target = BufferArgument;

// The thread's top-level op, from its beginning to its end.
struct FollowedOp {
  AuditEntry write{};
  std::vector<Source> sources{};
  std::vector<Target> targets{};
  std::vector<const void*> memories{};  // A result on one of its inputs' is a view.

  bool is_exchange() const { return write.role == AuditRole::Exchange; }

  const Buffer* source_like(const c10::TensorImpl* numbers, size_t place) const {
    const auto found = std::ranges::find_if(
        sources, [&](const Source& each) { return each.place == place && each.buffer.place.count == numbers->numel_; });
    return found != sources.end() ? &found->buffer : nullptr;
  }

  std::vector<trace::BufferId> sources_of(const Target& target) const {
    std::vector<trace::BufferId> found;
    for (const auto& [buffer, place] : sources) {
      if (place == target.place && buffer.owner == target.buffer.owner && buffer.id != target.buffer.id &&
          found.size() < kMostSources && std::ranges::count(found, buffer.id) == 0)
        found.push_back(buffer.id);
    }
    return found;
  }
};

thread_local std::optional<FollowedOp> followed_op;

void add_arguments(const c10::IValue& value, bool pairs_lists, bool is_written, std::vector<Argument>& found) {
  size_t place = 0;
  compat::for_each_tensor(value, [&](const c10::TensorImpl* tensor) {
    if (const c10::TensorImpl* numbers = dense_numbers_of(tensor)) found.push_back({numbers, place, is_written});
    place += pairs_lists ? 1 : 0;
  });
}

bool pairs_lists(const c10::FunctionSchema& schema) { return schema.name().starts_with("aten::_foreach"); }

std::vector<Argument> arguments_of(const c10::FunctionSchema& schema, const at::RecordFunction& record) {
  std::vector<Argument> found;
  for (size_t index = 0; index < std::min(record.inputs().size(), schema.arguments().size()); ++index) {
    // A collective's schema does not say what it overwrites.
    const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
    const bool is_written = (alias != nullptr && alias->isWrite()) || schema.name().starts_with("c10d::");
    add_arguments(record.inputs()[index], pairs_lists(schema), is_written, found);
  }
  return found;
}

bool is_current_gradient(Journal& journal, const Buffer& buffer) {
  return journal.gradients[buffer.owner].buffer == buffer.id;
}

void add_state(Journal& journal, Draft& draft, const Buffer& buffer, uint8_t flags = 0) {
  draft.add_state(buffer, flags | (is_current_gradient(journal, buffer) ? audit_flag::kIsGrad : 0));
}

void note_weight_write(Session& session, Draft& draft) {
  auto& journal = session.table<Journal>();
  if (!journal.steps.empty()) journal.steps.back().has_written_weights = true;
  if (!std::exchange(journal.has_weight_write, true))
    draft.add({.role = AuditRole::WeightWrite, .stack = current_stack(session)});
}

// The program's own code inside a backward is a hook, which may keep what it is given.
void follow_in_backward(Session& session, Draft& draft, const std::vector<Argument>& arguments) {
  auto& journal = session.table<Journal>();
  if (!journal.has_read && current_stack(session) != journal.backward_stack) journal.note_read(session);
  for (const Argument& each : arguments) {
    for (const Buffer& buffer : each.is_written ? journal.buffers.overlapping(each.numbers) : std::vector<Buffer>()) {
      if (is_current_gradient(journal, buffer) &&
          std::exchange(journal.gradients[buffer.owner].sketched_in, journal.backward) != journal.backward)
        add_state(journal, draft, buffer, audit_flag::kBeforeBackward);
    }
  }
}

void keep_what_optimizer_read(Journal& journal, Draft& draft, const FollowedOp& op) {
  const uint32_t optimizer = journal.steps.back().optimizer;
  for (const auto& [buffer, place] : op.targets) {
    if (is_current_gradient(journal, buffer) && journal.take_for_step(buffer.owner, optimizer))
      draft.add_sketches(
          {.role = AuditRole::Applied, .flags = audit_flag::kIsGrad, .buffer = buffer.id, .subject = optimizer},
          *buffer.contents, buffer.place);
  }
}

void find_buffers(Session& session, Draft& draft, const std::vector<Argument>& arguments, FollowedOp& op) {
  Buffers& buffers = session.table<Journal>().buffers;
  std::vector<const Argument*> others;
  for (const Argument& each : arguments) {
    op.memories.push_back(compat::storage_of(each.numbers));
    const std::vector<Buffer> found = buffers.overlapping(each.numbers);
    for (const Buffer& buffer : found) (each.is_written ? op.targets : op.sources).push_back({buffer, each.place});
    if (each.is_written && found.empty()) others.push_back(&each);
  }
  for (const Argument* each : others) {
    if (buffers.is_weight(each->numbers)) {
      note_weight_write(session, draft);
    } else if (const Buffer* source = op.source_like(each->numbers, each->place)) {
      if (const auto added = buffers.at(Place(each->numbers), source->owner, source->contents))
        op.targets.push_back({*added, each->place});
    }
  }
}

void add_sources(Journal& journal, Draft& draft, const FollowedOp& op, const Target& target) {
  for (const trace::BufferId id : op.sources_of(target))
    add_state(journal, draft,
              std::ranges::find(op.sources, id, [](const Source& each) { return each.buffer.id; })->buffer);
}

void add_results(Journal& journal, Draft& draft, const std::vector<Argument>& results, FollowedOp& op) {
  for (const Argument& each : results) {
    const Buffer* source = op.source_like(each.numbers, each.place);
    if (source == nullptr || std::ranges::count(op.memories, compat::storage_of(each.numbers)) > 0) continue;
    if (const auto added = journal.buffers.at(Place(each.numbers), source->owner, source->contents))
      add_sources(journal, draft, op, op.targets.emplace_back(Target{*added, each.place}));
  }
}

}  // namespace

void before_op(const c10::FunctionSchema& schema, const at::RecordFunction& record) {
  followed_op.reset();
  if (compat::only_describes(schema)) return;
  const std::vector<Argument> arguments = arguments_of(schema, record);
  Draft draft;
  with_session([&](Session& session) {
    auto& journal = session.table<Journal>();
    if (in_backward()) return follow_in_backward(session, draft, arguments);
    if (!journal.steps.empty() && !journal.steps.back().is_read_late) return;
    FollowedOp op;
    find_buffers(session, draft, arguments, op);
    if (op.sources.empty() && op.targets.empty()) return;
    if (journal.is_optimizer_at_work(session, schema.name().ends_with("zero_")))
      return keep_what_optimizer_read(journal, draft, op);
    if (!op.sources.empty()) journal.note_read(session);
    const bool is_exchange = schema.name().find("c10d") != std::string::npos;
    op.write = {.role = is_exchange ? AuditRole::Exchange : AuditRole::Write,
                .stack = current_stack(session),
                .name = session.intern(schema.name())};
    for (const Target& target : op.targets) {
      add_sources(journal, draft, op, target);
      add_state(journal, draft, target.buffer);
    }
    followed_op = std::move(op);
  });
  draft.commit();
}

void after_op(const at::RecordFunction& record) {
  std::optional<FollowedOp> op = std::exchange(followed_op, std::nullopt);
  if (!op) return;
  std::vector<Argument> results;
  for (const c10::IValue& result : record.outputs())
    add_arguments(result, pairs_lists(*compat::schema_of(record)), true, results);
  Draft draft;
  with_session([&](Session& session) {
    auto& journal = session.table<Journal>();
    add_results(journal, draft, results, *op);
    for (const Target& target : op->targets) {
      AuditEntry write = op->write;
      write.buffer = target.buffer.id;
      write.sources = op->sources_of(target);
      draft.add_for_each_piece(write, *target.buffer.contents);
      // A collective may still be running. Whatever touches the buffer next finds its result.
      if (!op->is_exchange()) add_state(journal, draft, target.buffer);
    }
  });
  draft.commit();
}

}  // namespace gradblame::runtime::ledger
