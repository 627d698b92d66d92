#include "trace/writer.h"

#include <cstring>
#include <utility>

#include "trace/codec.h"

namespace gradblame::trace {
namespace {

constexpr uint32_t kPublishAt = Sink::kTailCapacity * 3 / 4;
constexpr uint64_t kMaxDictionaryBytes = 8U << 20;
constexpr uint64_t kDictionaryEntryOverhead = 96;
constexpr uint64_t kSegmentsPerFile = 16;
constexpr uint64_t kMostOverfull = 2;  // A segment waits for its step to end until it is this many times full.

std::string definition(Definition type, std::initializer_list<uint64_t> numbers) {
  std::string record(1, static_cast<char>(type));
  for (const uint64_t number : numbers) append_varint(record, number);
  return record;
}

constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15ULL;

uint64_t site_of(const Event& event) { return event.stack + (uint64_t{event.name} << 32); }

// Its bytes may vary from step to step, which must not spoil its neighbours.
bool stands_alone(const Event& event) {
  return event.kind == Kind::Collective || event.kind == Kind::Audit || event.kind == Kind::Surge ||
         event.kind == Kind::Snapshot;
}

// Chunks end where the content says so, so that the same work is cut at the same places in every step.
bool ends_chunk(const Event& event) {
  if (event.kind == Kind::Step || event.kind == Kind::BackwardEnd || stands_alone(event)) return true;
  const bool by_operand = event.stack == 0 && !event.inputs.empty() && event.inputs[0].has(Operand::kLasting);
  const uint64_t content = by_operand ? event.inputs[0].id : site_of(event);
  return content != 0 && (content * kGoldenRatio) >> 59 == 0;
}

}  // namespace

Writer::Writer(const std::string& folder, WriterOptions options)
    : options_(options), sink_(folder, options.use_mapping) {
  start_block(true);
}

StringId Writer::define(std::string_view text) {
  add_definition(definition(Definition::String, {}).append(text));
  return ++strings_;
}

FrameId Writer::define(const Frame& frame) {
  add_definition(definition(Definition::Frame, {frame.file, frame.function, frame.line, frame.end_line, frame.column,
                                                frame.end_column, frame.function_line, frame.address}));
  return ++frames_;
}

StackId Writer::define(const StackNode& node) {
  add_definition(definition(Definition::Stack, {node.caller, node.frame, node.module}));
  return ++stacks_;
}

void Writer::add_source(StringId file, uint32_t first_line, std::string_view lines) {
  add_definition(definition(Definition::Source, {file, first_line}).append(lines));
}

void Writer::set_property(std::string_view key, std::string_view value) {
  std::string record = definition(Definition::Property, {});
  append_text(record, key);
  add_definition(record.append(value));
}

void Writer::add_numbers(const StepNumbers& numbers) {
  std::string record = definition(Definition::StepNumbers, {});
  append_step_numbers(record, numbers);
  append_text(step_numbers_, record);
  add_record(record, true);
}

void Writer::add_definition(const std::string& record) {
  append_text(definitions_, record);
  add_record(record, true);
}

// A loop whose count varies, such as one over routed experts, is cut where an op comes round again.
bool Writer::begins_iteration(const Event& event) {
  constexpr uint32_t kShortestIteration = 8;
  if (event.kind != Kind::Op) return false;
  const uint64_t site = site_of(event);
  const auto [earlier, at] = std::exchange(recent_ops_[site * kGoldenRatio >> 56], {site, next_ordinal_});
  return earlier == site && chunk_events_ >= kShortestIteration && at + chunk_events_ >= next_ordinal_;
}

Ordinal Writer::append(const Event& event) {
  if (stands_alone(event) || begins_iteration(event)) end_chunk();
  if (scratch_.size() < max_encoded_size(event)) scratch_.resize(max_encoded_size(event));
  const std::string_view record(scratch_.data(), encode(event, newest_, scratch_.data()));
  const Ordinal ordinal = next_ordinal_++;
  if (is_tallied(event)) ++tallies_[{event.kind, event.subject}];
  if (event.is_landmark()) segments_.back().note(event);
  chunk_ += record;
  ++chunk_events_;
  add_record(record, false);
  if (ends_chunk(event) || chunk_events_ >= kMaxChunkEvents) {
    end_chunk();
    // Segments hold whole steps, so that no backward is left without its forward.
    has_stepped_ = has_stepped_ || event.kind == Kind::Step;
    const bool ends_step = event.kind == (has_stepped_ ? Kind::Step : Kind::BackwardEnd);
    const bool ends_segment = ends_step && !event.has(flag::kInBackward) && segment_is_full(1);
    if (ends_segment || tail_size_ >= kPublishAt) publish(ends_segment);
  }
  const bool is_frequent = event.kind == Kind::Gradient || event.kind == Kind::Marked || event.kind == Kind::Branch ||
                           event.kind == Kind::GradientValues || event.kind == Kind::WeightValues;
  if (event.is_landmark() && !is_frequent) sink_.flush();
  return ordinal;
}

// The record is already in the block under construction; the tail holds a copy until that is published.
void Writer::add_record(std::string_view record, bool is_definition) {
  if (tail_size_ + kMaxVarintBytes + record.size() > Sink::kTailCapacity) {
    publish();
    return;
  }
  char* out = put_varint(sink_.tail() + tail_size_, (record.size() << 1) | (is_definition ? 1 : 0));
  std::memcpy(out, record.data(), record.size());
  tail_size_ = static_cast<uint32_t>(out + record.size() - sink_.tail());
  sink_.commit(tail_size_);
}

// A new chunk is stored whole. Known ones are stored as runs of ids, and a repeated step is mostly one run.
void Writer::end_chunk() {
  if (chunk_.empty()) return;
  const auto known = dictionary_.find(std::string_view(chunk_));
  if (known != dictionary_.end() && run_length_ > 0 && known->second == run_first_ + run_length_) {
    ++run_length_;
  } else {
    end_run();
    if (known != dictionary_.end()) {
      run_first_ = known->second;
      run_length_ = 1;
    } else {
      append_varint(references_, (chunk_.size() << 1) | 1);
      references_ += chunk_;
      dictionary_bytes_ += chunk_.size() + kDictionaryEntryOverhead;
      dictionary_.emplace(chunk_, dictionary_.size());
    }
  }
  chunk_.clear();
  chunk_events_ = 0;
}

void Writer::end_run() {
  if (run_length_ == 0) return;
  append_varint(references_, uint64_t{run_first_} << 1);
  append_varint(references_, run_length_);
  run_length_ = 0;
}

bool Writer::segment_is_full(uint64_t times) const {
  return dictionary_bytes_ > times * kMaxDictionaryBytes ||
         segments_.back().size() > times * options_.max_size / kSegmentsPerFile;
}

void Writer::publish(bool ends_segment) {
  end_chunk();
  end_run();
  std::string payload = block_start_;
  append_text(payload, definitions_ + std::exchange(step_numbers_, {}));
  sink_.publish(payload + references_);
  segments_.back().add_block(sink_.size(), definitions_);
  definitions_.clear();
  references_.clear();
  tail_size_ = 0;
  if (sink_.size() > options_.max_size) Segment::drop_oldest(segments_, sink_, options_.max_size);
  start_block(ends_segment || segment_is_full(kMostOverfull));
}

void Writer::start_block(bool starts_segment) {
  block_start_.clear();
  append_varint(block_start_, (uint64_t{sink_.next_block()} << 1) | (starts_segment ? 1 : 0));
  if (!starts_segment) return;
  dictionary_.clear();
  dictionary_bytes_ = 0;
  for (const uint64_t number : {next_ordinal_, newest_, uint64_t{tallies_.size()}}) append_varint(block_start_, number);
  for (const auto& [lane, count] : tallies_) {
    for (const uint64_t number : {static_cast<uint64_t>(lane.first), uint64_t{lane.second}, count}) {
      append_varint(block_start_, number);
    }
  }
  segments_.emplace_back(sink_.size(), block_start_, newest_);
}

}  // namespace gradblame::trace
