#include "trace/writer.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

#include "trace/codec.h"

namespace gradblame::trace {
namespace {

constexpr uint32_t kPublishAt = Sink::kTailCapacity * 3 / 4;
constexpr uint64_t kMaxDictionaryBytes = 8U << 20;
constexpr uint64_t kDictionaryEntryOverhead = 96;
constexpr uint64_t kSegmentsPerFile = 16;

std::string definition(Definition type, std::initializer_list<uint64_t> numbers) {
  std::string record(1, static_cast<char>(type));
  for (const uint64_t number : numbers) append_varint(record, number);
  return record;
}

// Chunks end where the content says so, so that the same work is cut at the same places in every step.
bool ends_chunk(const Event& event) {
  if (event.kind == Kind::Step || event.kind == Kind::BackwardEnd || event.kind == Kind::Collective) return true;
  const bool by_operand = event.stack == 0 && !event.inputs.empty() && event.inputs[0].has(Operand::kLasting);
  const uint64_t content = by_operand ? event.inputs[0].id : event.stack + (uint64_t{event.name} << 32);
  return content != 0 && (content * 0x9E3779B97F4A7C15ULL) >> 59 == 0;
}

bool is_news(const Event& event) {
  switch (event.kind) {
    case Kind::Module:
    case Kind::Child:
    case Kind::Parameter:
    case Kind::Optimizer:
    case Kind::Updated:
    case Kind::Group:
    case Kind::Reducer:
    case Kind::Unit:
    case Kind::Failure:
      return true;
    default:
      return event.has(flag::kFailed);
  }
}

}  // namespace

Writer::Writer(const std::string& folder, WriterOptions options)
    : options_(options), sink_(folder, options.use_mapping) {
  start_block();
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

void Writer::add_definition(const std::string& record) {
  append_text(definitions_, record);
  segments_.back().holds_news = true;
  add_record(record, true);
}

Ordinal Writer::append(const Event& event) {
  if (event.kind == Kind::Collective) end_chunk();  // Its size may vary, which must not spoil its neighbours.
  if (scratch_.size() < max_encoded_size(event)) scratch_.resize(max_encoded_size(event));
  const std::string_view record(scratch_.data(), encode(event, newest_, scratch_.data()));
  const Ordinal ordinal = next_ordinal_++;
  if (is_tallied(event)) ++tallies_[{event.kind, event.subject}];
  if (is_news(event)) segments_.back().holds_news = true;
  chunk_ += record;
  ++chunk_events_;
  add_record(record, false);
  if (ends_chunk(event) || chunk_events_ >= kMaxChunkEvents) {
    end_chunk();
    if (tail_size_ >= kPublishAt) publish();
  }
  if (event.is_landmark() && event.kind != Kind::Gradient && event.kind != Kind::Marked) sink_.flush();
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

void Writer::publish() {
  end_chunk();
  end_run();
  std::string payload = block_start_;
  append_text(payload, definitions_);
  sink_.publish(payload + references_);
  definitions_.clear();
  references_.clear();
  tail_size_ = 0;
  segments_.back().extent.end = sink_.size();
  if (sink_.size() > options_.max_size) drop_repeats();
  start_block();
}

void Writer::start_block() {
  const bool starts_segment = segments_.empty() || dictionary_bytes_ > kMaxDictionaryBytes ||
                              segments_.back().extent.size() > options_.max_size / kSegmentsPerFile;
  block_start_.clear();
  append_varint(block_start_, (uint64_t{sink_.next_block()} << 1) | (starts_segment ? 1 : 0));
  if (!starts_segment) return;
  dictionary_.clear();
  dictionary_bytes_ = 0;
  segments_.push_back({.extent = {sink_.size(), sink_.size()}});
  for (const uint64_t number : {next_ordinal_, newest_, uint64_t{tallies_.size()}}) append_varint(block_start_, number);
  for (const auto& [lane, count] : tallies_) {
    for (const uint64_t number : {static_cast<uint64_t>(lane.first), uint64_t{lane.second}, count}) {
      append_varint(block_start_, number);
    }
  }
}

// Oldest first, down to half the cap so that the copying stays rare.
void Writer::drop_repeats() {
  constexpr size_t kKeptAtEnd = 2;
  uint64_t size = sink_.size();
  uint64_t position = segments_.front().extent.begin;
  std::vector<Segment> kept;
  std::vector<Sink::Extent> extents;
  for (size_t index = 0; index < segments_.size(); ++index) {
    const Segment& segment = segments_[index];
    if (index > 0 && index + kKeptAtEnd < segments_.size() && !segment.holds_news && size > options_.max_size / 2) {
      size -= segment.extent.size();
      continue;
    }
    extents.push_back(segment.extent);
    kept.push_back({{position, position + segment.extent.size()}, segment.holds_news});
    position += segment.extent.size();
  }
  if (size > options_.max_size) throw std::runtime_error("the trace reached --max-size and has no repeats to drop");
  sink_.keep_only(extents);
  segments_ = std::move(kept);
}

}  // namespace gradblame::trace
