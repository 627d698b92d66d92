// From a file's bytes to a Trace, one block at a time.
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <sstream>

#include "trace/reader.h"
#include "trace/segments.h"

namespace gradblame::trace {
namespace {

constexpr size_t kMostChunksInPhrase = 64, kPhrasesPerBookmark = 16;

void require(bool condition, const char* problem) {
  if (!condition) throw FormatError(problem);
}

class PastLimit : public FormatError {
 public:
  using FormatError::FormatError;
};

template <class Fields>
bool read_fields(std::istream& file, Fields& fields) {
  return static_cast<bool>(file.read(reinterpret_cast<char*>(&fields), sizeof fields));
}

// In pieces, since `count` cannot be trusted.
bool read_bytes(std::istream& file, size_t count, std::string& bytes) {
  constexpr size_t kPiece = 1U << 20;
  for (size_t done = 0; done < count && file; done = bytes.size()) {
    bytes.resize(std::min(count, done + kPiece));
    file.read(&bytes[done], static_cast<std::streamsize>(bytes.size() - done));
  }
  if (count == 0) bytes.clear();
  return static_cast<bool>(file);
}

FileHeader read_header(std::istream& file) {
  FileHeader header;
  require(read_fields(file, header), "it is too short to be a trace");
  require(header.magic == kMagic, "it is not a gradblame trace");
  if (header.version == 0 || header.version > kFormatVersion) {
    throw FormatError("it has format version " + std::to_string(header.version) + " and this gradblame reads up to " +
                      std::to_string(kFormatVersion) + "; upgrade gradblame");
  }
  return header;
}

std::ifstream open_regular(const std::filesystem::path& path) {
  std::error_code error;
  const bool is_regular = std::filesystem::is_regular_file(path, error);
  if (error) throw FormatError(error.message());
  require(is_regular, "it is not a regular file");
  require(std::filesystem::file_size(path, error) <= Trace::kMaxFileSize, "it is larger than the limit of 4 GiB");
  std::ifstream file(path, std::ios::binary);
  if (!file) throw FormatError(std::generic_category().message(errno));
  return file;
}

// Leaves the file where it was, which is at its first block.
size_t count_segments(std::istream& file) {
  const std::streampos first = file.tellg();
  size_t count = 0;
  for (BlockHeader block; read_fields(file, block); file.seekg(block.size, std::ios::cur)) count += file.peek() & 1;
  file.clear();
  file.seekg(first);
  return count;
}

// The events that outlast the chunk's segment. Their operands that are numbered by age would be wrong without the rest.
std::string remainder_of(std::string_view chunk) {
  std::string kept;
  Event event;
  TensorId newest = 0;
  for (Cursor cursor(chunk); !cursor.done();) {
    decode(cursor, newest, event);
    if (!outlasts_its_segment(event)) continue;
    for (auto* operands : {&event.inputs, &event.outputs})
      std::erase_if(*operands, [](const Operand& each) { return !each.has(Operand::kLasting); });
    kept += encoded(event, newest);
  }
  return kept;
}

bool is_observed(const Trace& trace, uint32_t version, size_t observation) {
  if (observation == static_cast<size_t>(Observation::Branches) && !trace.property(kBranchesLostKey).empty())
    return false;
  if (version > 1) {
    const std::string word = std::string(" ").append(kObservationWords.at(observation)).append(" ");
    return std::string(" ").append(trace.property(kObservedKey)).find(word) != std::string::npos;
  }
  // Format 1 knew three, and named those that it lacked.
  constexpr std::array kLacking = {"reads of saved tensors", "grad-mode switches", "DDP's reducer"};
  return observation < kLacking.size() &&
         trace.property("unobserved").find(kLacking.at(observation)) == std::string_view::npos;
}

bool has_kind(std::string_view record, Kind kind) { return record.starts_with(static_cast<char>(kind)); }
bool has_payload(std::string_view record) { return has_kind(record, Kind::Audit) || has_kind(record, Kind::Snapshot); }

}  // namespace

class Parser {
 public:
  Parser(std::istream& file, const std::filesystem::path& path, const std::shared_ptr<Pool>& pool)
      : file_(file), header_(read_header(file)) {
    trace_.path_ = path;
    trace_.pool_ = pool;
  }

  uint64_t tail_state() const { return header_.tail_state; }

  // In file order, and on to the end as it is then: a tail that is recycled meanwhile is superseded by its block.
  Trace read(Extent extent) {
    std::string tail;
    require(read_bytes(file_, header_.tail_capacity, tail), "it is truncated before its first event");
    if (extent == Extent::Ends) segment_count_ = count_segments(file_);
    const auto& reason = header_.stop_reason;
    trace_.cut_short_.assign(reason.data(), strnlen(reason.data(), reason.size()));
    try {
      read_blocks();
      read_tail(unpublished_part(tail));
    } catch (const PastLimit&) {
      throw;
    } catch (const FormatError& error) {
      trace_.cut_short_ = std::string("the file is damaged: ") + error.what();
    }
    return finish();
  }

 private:
  struct StoredChunk {
    const Chunk* chunk;  // Null if nothing of it is kept.
    Trace::StoredPayload payload{};
  };

  // A last block that a kill interrupted is no damage: the tail still holds its events.
  void read_blocks() {
    block_position_ = sizeof header_ + header_.tail_capacity;
    for (BlockHeader block; read_fields(file_, block) && read_bytes(file_, block.size, block_);) {
      require(checksum(block_) == block.checksum, "a block fails its checksum");
      block_position_ += sizeof block;
      read_block();
      block_position_ += block.size;
    }
  }

  void read_block() {
    Cursor cursor(block_);
    const uint64_t start = cursor.varint();
    const bool starts_segment = (start & 1) != 0;
    require(starts_segment ? start >> 1 >= next_block_ : start >> 1 == next_block_, "a block is out of order");
    next_block_ = (start >> 1) + 1;
    if (starts_segment) start_segment(cursor);
    for (Cursor definitions(cursor.text()); !definitions.done();) read_definition(definitions.text());
    while (!cursor.done()) {
      const uint64_t tag = cursor.varint();
      if ((tag & 1) != 0) {
        segment_chunks_.push_back(store(cursor.bytes(tag >> 1)));
        const Chunk* chunk = segment_chunks_.back().chunk;
        require(chunk == nullptr || chunk->events <= kMaxChunkEvents, "a chunk holds more than 256 events");
        add(segment_chunks_.back());
        continue;
      }
      const uint64_t first = tag >> 1;
      const uint64_t count = cursor.varint32();
      require(first + count <= segment_chunks_.size(), "a block repeats events that it never stored");
      for (const StoredChunk& stored : std::span(segment_chunks_).subspan(first, count)) add(stored);
    }
  }

  void start_segment(Cursor& cursor) {
    const Ordinal ordinal = cursor.varint();
    require(ordinal >= trace_.end_ && ordinal < (1ULL << 60), "a segment goes back in time");
    const TensorId newest = cursor.varint();
    Tallies tallies;
    for (uint64_t lanes = cursor.varint(); lanes > 0; --lanes) {
      const auto kind = static_cast<Kind>(std::min(cursor.varint(), static_cast<uint64_t>(Kind::Unknown)));
      const uint32_t subject = cursor.varint32();
      tallies[{kind, subject}] = cursor.varint32();
    }
    end_phrase();
    trace_.bookmarks_.push_back({trace_.sequence_.size(), ordinal, newest});
    trace_.segments_.push_back({trace_.bookmarks_.back()});
    if (ordinal > trace_.end_) trace_.segments_.back().after_gap = std::move(tallies);
    trace_.end_ = ordinal;
    newest_ = newest;
    segment_chunks_.clear();
    ++segments_begun_;
    is_dropping_ = segments_begun_ > 1 && segments_begun_ + kSegmentsKeptAtEnd <= segment_count_;
  }

  // The checksum and the state are two stores, so a killed or running process may show them a record apart.
  std::string_view unpublished_part(std::string_view tail) const {
    const uint64_t block = header_.tail_state >> 32;
    require(block <= next_block_, "its last blocks are missing");
    const size_t committed = block == next_block_ ? static_cast<uint32_t>(header_.tail_state) : 0;
    // An older recorder's reason may reach into the field.
    if (header_.tail_check == 0 || header_.stop_reason.back() != 0) return Cursor(tail).bytes(committed);
    const std::string_view checked = tail.substr(0, static_cast<uint32_t>(header_.tail_check));
    if (checksum(checked, empty_tail_checksum(next_block_)) == header_.tail_check >> 32) return checked;
    require(committed == 0, "its last events fail their checksum");
    return {};
  }

  // It is cut into chunks where the ranks begin to differ, so that they can share the rest.
  void read_tail(std::string_view tail) {
    std::string events;
    const auto end_chunk = [&] {
      if (!events.empty()) add({&validated(std::exchange(events, {}))});
    };
    for (Cursor cursor(tail); !cursor.done();) {
      const uint64_t tag = cursor.varint();
      const std::string_view record = cursor.bytes(tag >> 1);
      if ((tag & 1) != 0) {
        read_definition(record);
        continue;
      }
      if (has_payload(record)) end_chunk();
      events += record;
      if (has_payload(record) || has_kind(record, Kind::BackwardEnd)) end_chunk();
    }
    end_chunk();
  }

  void read_definition(std::string_view record) {
    Definitions& defined = *defined_;
    Cursor cursor(record);
    switch (static_cast<Definition>(cursor.bytes(1).front())) {
      case Definition::String:
        defined.strings.push_back(defined.texts.emplace_back(cursor.rest()));
        return;
      case Definition::Frame:
        defined.frames.push_back({cursor.varint32(), cursor.varint32(), cursor.varint32(), cursor.varint32(),
                                  cursor.varint32(), cursor.varint32(), cursor.varint32(), cursor.varint()});
        return;
      case Definition::Stack: {
        const StackNode node{cursor.varint32(), cursor.varint32(), cursor.varint32()};
        require(node.caller < defined.stacks.size() && node.frame < defined.frames.size(),
                "a stack has an unknown frame");
        require(stack_depths_[node.caller] < kMaxStackDepth, "a stack is deeper than the limit of 4096 frames");
        stack_depths_.push_back(stack_depths_[node.caller] + 1);
        defined.stacks.push_back(node);
        return;
      }
      case Definition::Source:
        defined.sources.push_back({cursor.varint32(), cursor.varint32(), defined.texts.emplace_back(cursor.rest())});
        return;
      case Definition::Property: {
        const std::string key(cursor.text());
        trace_.properties_[key] = cursor.rest();
        return;
      }
      case Definition::StepNumbers:
        read_step_numbers(cursor);
        if (!is_dropping_) trace_.step_numbers_ += record.substr(1, record.size() - 1 - cursor.rest().size());
        return;
    }  // Any other is a later release's.
  }

  const Chunk& validated(std::string_view bytes) {
    const Chunk& chunk = trace_.pool_->chunk(bytes);
    require(chunk.highest_stack < defined_->stacks.size() && chunk.highest_name < defined_->strings.size(),
            "an event has an unknown stack or name");
    return chunk;
  }

  // Of an event that is a chunk by itself and ends with its payload, only the rest is kept.
  StoredChunk store(std::string_view bytes) {
    if (is_dropping_) {
      const std::string kept = remainder_of(bytes);
      return {kept.empty() ? nullptr : &validated(kept)};
    }
    if (trace_.path_.empty() || !has_payload(bytes)) return {&validated(bytes)};
    Cursor cursor(bytes);
    TensorId newest = 0;
    Event event;
    decode(cursor, newest, event);
    const std::string payload = std::exchange(event.payload, {});
    if (!cursor.done() || !bytes.ends_with(payload) || !event.inputs.empty() || !event.outputs.empty())
      return {&validated(bytes)};
    const auto end_in_block = static_cast<uint64_t>(bytes.end() - std::string_view(block_).begin());
    return {&validated(encoded(event, newest)),
            {.position = block_position_ + end_in_block - payload.size(),
             .size = payload.size(),
             .hash = std::hash<std::string_view>{}(payload)}};
  }

  void add(const StoredChunk& stored) {
    if (stored.chunk == nullptr) return;
    const Chunk& chunk = *stored.chunk;
    landmark_bytes_ += chunk.landmark_bytes + stored.payload.size;
    milestones_ += chunk.milestones;
    if (++references_ > Trace::kMaxChunkReferences || landmark_bytes_ > Trace::kMaxLandmarkBytes ||
        milestones_ > Trace::kMaxMilestones)
      throw PastLimit("it holds more events than gradblame reads; record with a smaller --max-size");
    if (stored.payload.size > 0) trace_.payloads_.emplace_back(stored.payload).ordinal = trace_.end_;
    phrase_.chunks.push_back(&chunk);
    phrase_.events += chunk.events;
    phrase_.kinds |= chunk.kinds;
    phrase_.born += chunk.born;
    trace_.end_ += chunk.events;
    newest_ += chunk.born;
    if ((chunk.kinds & bit_of(Kind::BackwardEnd)) != 0 || phrase_.chunks.size() == kMostChunksInPhrase) end_phrase();
  }

  void end_phrase() {
    if (phrase_.chunks.empty()) return;
    const auto key_of = [](const Trace::Phrase& phrase) {
      const std::span<const std::byte> bytes = std::as_bytes(std::span(phrase.chunks));
      return std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    };
    auto known = phrase_ids_.find(key_of(phrase_));
    if (known == phrase_ids_.end()) {
      const auto id = static_cast<uint32_t>(trace_.phrases_.size());
      known = phrase_ids_.emplace(key_of(trace_.phrases_.emplace_back(phrase_)), id).first;
    }
    trace_.sequence_.push_back(known->second);
    phrase_.chunks.clear();
    phrase_.events = phrase_.kinds = phrase_.born = 0;
    if (trace_.sequence_.size() % kPhrasesPerBookmark == 0)
      trace_.bookmarks_.push_back({trace_.sequence_.size(), trace_.end_, newest_});
  }

  Trace finish() {
    end_phrase();
    std::ranges::stable_sort(defined_->sources, {}, &SourceRun::place);
    trace_.defined_ = &trace_.pool_->intern(std::move(defined_));
    for (size_t observation = 0; observation < kObservationWords.size(); ++observation)
      trace_.observations_ |= is_observed(trace_, header_.version, observation) ? 1U << observation : 0;
    // A job may have thousands of traces.
    [](auto&... tables) { (tables.shrink_to_fit(), ...); }(trace_.step_numbers_, trace_.phrases_, trace_.sequence_,
                                                           trace_.bookmarks_, trace_.payloads_);
    return std::move(trace_);
  }

  std::istream& file_;
  FileHeader header_;
  Trace trace_;
  std::unique_ptr<Definitions> defined_ = std::make_unique<Definitions>();
  std::vector<uint32_t> stack_depths_{0};

  std::string block_;
  uint64_t block_position_ = 0, next_block_ = 0;
  std::vector<StoredChunk> segment_chunks_;
  size_t segments_begun_ = 0, segment_count_ = 0;  // The second is 0 if all are read.
  bool is_dropping_ = false;
  Trace::Phrase phrase_;
  std::unordered_map<std::string_view, uint32_t> phrase_ids_;  // By the bytes of their lists, which never move.
  uint64_t references_ = 0, landmark_bytes_ = 0, milestones_ = 0;
  TensorId newest_ = 0;
};

Trace Trace::open(const std::filesystem::path& path, const std::shared_ptr<Pool>& pool, Extent extent) {
  std::ifstream file = open_regular(path);
  Parser parser(file, path, pool);
  Trace trace = parser.read(extent);
  const Life life = trace.properties_.contains("process") ? life_of(trace.property("process")) : Life::Ended;
  // It may have written its last events, and ended, since the file was read.
  if (life == Life::Ended && tail_state_of(path) != parser.tail_state()) {
    file = open_regular(path);
    trace = Parser(file, path, pool).read(extent);
  }
  trace.life_ = life;
  return trace;
}

Trace Trace::parse(std::string_view bytes) {
  std::istringstream file{std::string(bytes)};
  return Parser(file, {}, std::make_shared<Pool>()).read(Extent::Whole);
}

uint64_t tail_state_of(const std::filesystem::path& path) {
  FileHeader header;
  std::ifstream file(path, std::ios::binary);
  read_fields(file, header);
  return header.tail_state;
}

}  // namespace gradblame::trace
