#include "trace/reader.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <memory>

namespace gradblame::trace {
namespace {

constexpr size_t kReferencesPerBookmark = 64;

void require(bool condition, const char* problem) {
  if (!condition) throw FormatError(problem);
}

class PastLimit : public FormatError {
 public:
  using FormatError::FormatError;
};

uint64_t bit_of(Kind kind) { return 1ULL << static_cast<int>(kind); }

// The landmarks that the analyzer keeps one by one, so that their number decides its memory.
bool is_milestone(Kind kind) {
  switch (kind) {
    case Kind::Gradient:
    case Kind::Marked:
    case Kind::RequiresGrad:
    case Kind::UnitState:
    case Kind::UnitOutput:
    case Kind::StandIn:
    case Kind::Payload:
    case Kind::StaleRead:
    case Kind::Reduced:
    case Kind::Branch:
    case Kind::ValuesLag:
    case Kind::Synchronized:
    case Kind::Moves:
    case Kind::Rate:
      return false;
    default:
      return true;
  }
}

// In file order, and on to the end as it is then: a tail that is recycled meanwhile is superseded by its block.
void read_up_to(int descriptor, uint64_t limit, std::string& bytes) {
  std::vector<char> buffer(1U << 16);
  while (bytes.size() < limit) {
    const ssize_t count = read(descriptor, buffer.data(), std::min<uint64_t>(buffer.size(), limit - bytes.size()));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw FormatError(std::strerror(errno));
    if (count == 0) return;
    bytes.append(buffer.data(), static_cast<size_t>(count));
  }
}

FileHeader read_header(std::string_view bytes) {
  FileHeader header;
  require(bytes.size() >= sizeof header, "it is too short to be a trace");
  std::memcpy(&header, bytes.data(), sizeof header);
  require(header.magic == kMagic, "it is not a gradblame trace");
  if (header.version == 0 || header.version > kFormatVersion) {
    throw FormatError("it has format version " + std::to_string(header.version) + " and this gradblame reads up to " +
                      std::to_string(kFormatVersion) + "; upgrade gradblame");
  }
  return header;
}

std::string read_file(const std::filesystem::path& path) {
  int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) throw FormatError(std::strerror(errno));
  const std::unique_ptr<int, void (*)(const int*)> closer(&descriptor, [](const int* open) { close(*open); });
  struct stat status {};
  require(fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode), "it is not a regular file");
  require(static_cast<uint64_t>(status.st_size) <= Trace::kMaxFileSize, "it is larger than the limit of 4 GiB");
  std::string bytes;
  read_up_to(descriptor, sizeof(FileHeader), bytes);
  read_header(bytes);
  read_up_to(descriptor, Trace::kMaxFileSize, bytes);
  return bytes;
}

}  // namespace

Trace Trace::open(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  Trace trace = parse(bytes);
  const std::string_view identity = trace.property("process");
  const Life life = trace.properties_.contains("process") ? life_of(identity) : Life::Ended;
  // It may have written its last events, and ended, since the file was read.
  if (life == Life::Ended && tail_state_of(path) != read_header(bytes).tail_state) trace = parse(read_file(path));
  trace.life_ = life;
  return trace;
}

uint64_t tail_state_of(const std::filesystem::path& path) {
  FileHeader header;
  std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(&header), sizeof header);
  return header.tail_state;
}

Trace Trace::parse(std::string_view bytes) {
  const FileHeader header = read_header(bytes);
  bytes.remove_prefix(sizeof header);
  require(bytes.size() >= header.tail_capacity, "it is truncated before its first event");
  Trace trace;
  trace.version_ = header.version;
  trace.cut_short_.assign(header.stop_reason.data(), strnlen(header.stop_reason.data(), header.stop_reason.size()));
  try {
    trace.read_blocks(bytes.substr(header.tail_capacity), header, bytes.substr(0, header.tail_capacity));
  } catch (const PastLimit&) {
    throw;
  } catch (const FormatError& error) {
    trace.cut_short_ = std::string("the file is damaged: ") + error.what();
  }
  std::ranges::stable_sort(trace.sources_, {}, &SourceRun::place);
  // A job may have thousands of traces.
  trace.stack_depths_ = std::vector<uint32_t>();
  [](auto&... tables) { (tables.shrink_to_fit(), ...); }(trace.sources_, trace.strings_, trace.frames_, trace.stacks_,
                                                         trace.chunks_, trace.references_);
  return trace;
}

void Trace::read_blocks(std::string_view blocks, const FileHeader& header, std::string_view tail) {
  // A last block that a kill interrupted is no damage: the tail still holds its events.
  for (BlockHeader block; blocks.size() >= sizeof block; blocks.remove_prefix(sizeof block + block.size)) {
    std::memcpy(&block, blocks.data(), sizeof block);
    if (block.size > blocks.size() - sizeof block) break;
    const std::string_view payload = blocks.substr(sizeof block, block.size);
    require(checksum(payload) == block.checksum, "a block fails its checksum");
    read_block(storage_.emplace_back(payload));
  }
  const uint64_t tail_block = header.tail_state >> 32;
  require(tail_block <= next_block_, "its last blocks are missing");
  if (tail_block == next_block_) read_tail(Cursor(tail).bytes(header.tail_state & 0xFFFFFFFF));
}

void Trace::read_block(std::string_view payload) {
  Cursor cursor(payload);
  const uint64_t start = cursor.varint();
  const bool starts_segment = (start & 1) != 0;
  require(starts_segment ? start >> 1 >= next_block_ : start >> 1 == next_block_, "a block is out of order");
  next_block_ = (start >> 1) + 1;
  if (starts_segment) start_segment(cursor);
  for (Cursor definitions(cursor.text()); !definitions.done();) read_definition(definitions.text());
  while (!cursor.done()) {
    const uint64_t tag = cursor.varint();
    if ((tag & 1) != 0) {
      add_chunk(cursor.bytes(tag >> 1));
      require(chunks_.back().events <= kMaxChunkEvents, "a chunk holds more than 256 events");
      continue;
    }
    const uint64_t first = tag >> 1;
    const uint64_t count = cursor.varint32();
    require(first + count <= chunks_.size() - segment_first_chunk_, "a block repeats events that it never stored");
    for (uint64_t index = 0; index < count; ++index) add_reference(segment_first_chunk_ + first + index);
  }
}

void Trace::start_segment(Cursor& cursor) {
  const Ordinal ordinal = cursor.varint();
  require(ordinal >= end_ && ordinal < (1ULL << 60), "a segment goes back in time");
  newest_ = cursor.varint();
  Tallies tallies;
  for (uint64_t lanes = cursor.varint(); lanes > 0; --lanes) {
    const auto kind = static_cast<Kind>(std::min(cursor.varint(), static_cast<uint64_t>(Kind::Unknown)));
    const uint32_t subject = cursor.varint32();
    tallies[{kind, subject}] = cursor.varint32();
  }
  if (ordinal > end_) gaps_[bookmarks_.size()] = std::move(tallies);
  end_ = ordinal;
  bookmarks_.push_back({references_.size(), end_, newest_});
  segment_first_chunk_ = chunks_.size();
}

void Trace::read_tail(std::string_view tail) {
  std::string& events = storage_.emplace_back();
  for (Cursor cursor(storage_.emplace_back(tail)); !cursor.done();) {
    const uint64_t tag = cursor.varint();
    const std::string_view record = cursor.bytes(tag >> 1);
    if ((tag & 1) != 0) {
      read_definition(record);
    } else {
      events += record;
    }
  }
  if (!events.empty()) add_chunk(events);
}

void Trace::read_definition(std::string_view record) {
  Cursor cursor(record);
  switch (static_cast<Definition>(cursor.bytes(1).front())) {
    case Definition::String:
      strings_.push_back(cursor.rest());
      return;
    case Definition::Frame:
      frames_.push_back({cursor.varint32(), cursor.varint32(), cursor.varint32(), cursor.varint32(), cursor.varint32(),
                         cursor.varint32(), cursor.varint32(), cursor.varint()});
      return;
    case Definition::Stack: {
      const StackNode node{cursor.varint32(), cursor.varint32(), cursor.varint32()};
      require(node.caller < stacks_.size() && node.frame < frames_.size(), "a stack has an unknown frame");
      require(stack_depths_[node.caller] < kMaxStackDepth, "a stack is deeper than the limit of 4096 frames");
      stack_depths_.push_back(stack_depths_[node.caller] + 1);
      stacks_.push_back(node);
      return;
    }
    case Definition::Source:
      sources_.push_back({cursor.varint32(), cursor.varint32(), cursor.rest()});
      return;
    case Definition::Property: {
      const std::string key(cursor.text());
      properties_[key] = cursor.rest();
      return;
    }
    case Definition::StepNumbers:
      return append_step_numbers(step_numbers_, read_step_numbers(cursor));
  }  // Any other is a later release's.
}

void Trace::add_chunk(std::string_view bytes) {
  require(!bytes.empty(), "a chunk is empty");
  Chunk chunk{.bytes = bytes};
  Event event;
  for (Cursor cursor(bytes); !cursor.done(); ++chunk.events) {
    const size_t left = cursor.rest().size();
    const TensorId born = chunk.born;
    decode(cursor, chunk.born, event);
    require(event.stack < stacks_.size() && event.name < strings_.size(), "an event has an unknown stack or name");
    if (!event.is_landmark()) continue;
    chunk.landmarks.push_back(
        {born, static_cast<uint32_t>(bytes.size() - left), static_cast<uint16_t>(chunk.events), event.kind});
    chunk.kinds |= bit_of(event.kind);
    chunk.landmark_bytes += static_cast<uint32_t>(left - cursor.rest().size());
    chunk.milestones += is_milestone(event.kind) ? 1 : 0;
  }
  chunk.landmarks.shrink_to_fit();
  chunks_.push_back(std::move(chunk));
  add_reference(chunks_.size() - 1);
}

void Trace::add_reference(size_t chunk) {
  landmark_bytes_ += chunks_[chunk].landmark_bytes;
  milestones_ += chunks_[chunk].milestones;
  if (references_.size() >= kMaxChunkReferences || landmark_bytes_ > kMaxLandmarkBytes || milestones_ > kMaxMilestones)
    throw PastLimit("it holds more events than gradblame reads; record with a smaller --max-size");
  if (references_.size() - bookmarks_.back().reference >= kReferencesPerBookmark) {
    bookmarks_.push_back({references_.size(), end_, newest_});
  }
  references_.push_back(static_cast<uint32_t>(chunk));
  end_ += chunks_[chunk].events;
  newest_ += chunks_[chunk].born;
}

std::string_view Trace::property(const std::string& key) const {
  const auto found = properties_.find(key);
  return found == properties_.end() ? std::string_view() : found->second;
}

std::vector<StepNumbers> Trace::step_numbers() const {
  std::vector<StepNumbers> all;
  for (Cursor cursor(step_numbers_); !cursor.done();) all.push_back(read_step_numbers(cursor));
  return all;
}

bool Trace::observed(Observation observation) const {
  const auto index = static_cast<size_t>(observation);
  if (observation == Observation::Branches && !property(kBranchesLostKey).empty()) return false;
  if (version_ > 1) {
    const std::string word = std::string(" ").append(kObservationWords.at(index)).append(" ");
    return std::string(" ").append(property(kObservedKey)).find(word) != std::string::npos;
  }
  // Format 1 knew three, and named those that it lacked.
  constexpr std::array kLacking = {"reads of saved tensors", "grad-mode switches", "DDP's reducer"};
  return index < kLacking.size() && property("unobserved").find(kLacking.at(index)) == std::string_view::npos;
}

size_t Trace::end_of(size_t bookmark) const {
  return bookmark + 1 < bookmarks_.size() ? bookmarks_[bookmark + 1].reference : references_.size();
}

void Trace::visit_landmarks(const Visitor& visit, const GapVisitor& resume_after_gap) const {
  visit_kinds(~bit_of(Kind::Branch), visit, resume_after_gap);
}

void Trace::visit_landmarks_of(std::initializer_list<Kind> kinds, const Visitor& visit) const {
  uint64_t wanted = 0;
  for (const Kind kind : kinds) wanted |= bit_of(kind);
  visit_kinds(wanted, visit, [](const Tallies&) {});
}

void Trace::visit_kinds(uint64_t kinds, const Visitor& visit, const GapVisitor& resume_after_gap) const {
  Event event;
  for (size_t bookmark = 0; bookmark < bookmarks_.size(); ++bookmark) {
    if (const auto gap = gaps_.find(bookmark); gap != gaps_.end()) resume_after_gap(gap->second);
    for (Bookmark at = bookmarks_[bookmark]; at.reference < end_of(bookmark); ++at.reference) {
      const Chunk& chunk = chunks_[references_[at.reference]];
      for (size_t index = 0; (chunk.kinds & kinds) != 0 && index < chunk.landmarks.size(); ++index) {
        const Chunk::Landmark& landmark = chunk.landmarks[index];
        if ((bit_of(landmark.kind) & kinds) == 0) continue;
        Cursor cursor(chunk.bytes.substr(landmark.offset));
        TensorId newest = at.newest + landmark.born;
        decode(cursor, newest, event);
        visit(at.ordinal + landmark.index, event);
      }
      at.ordinal += chunk.events;
      at.newest += chunk.born;
    }
  }
}

void Trace::visit(Ordinal first, Ordinal last, const Visitor& visit) const {
  const auto after = std::upper_bound(bookmarks_.begin() + 1, bookmarks_.end(), first,
                                      [](Ordinal wanted, const Bookmark& mark) { return wanted < mark.ordinal; });
  Event event;
  for (auto bookmark = static_cast<size_t>(after - bookmarks_.begin()) - 1; bookmark < bookmarks_.size(); ++bookmark) {
    for (Bookmark at = bookmarks_[bookmark]; at.reference < end_of(bookmark); ++at.reference) {
      const Chunk& chunk = chunks_[references_[at.reference]];
      if (at.ordinal + chunk.events <= first) {
        at.ordinal += chunk.events;
        at.newest += chunk.born;
        continue;
      }
      for (Cursor cursor(chunk.bytes); !cursor.done(); ++at.ordinal) {
        if (at.ordinal > last) return;
        decode(cursor, at.newest, event);
        if (at.ordinal >= first && event.kind != Kind::Unknown) visit(at.ordinal, event);
      }
    }
  }
}

std::optional<Event> Trace::event_at(Ordinal ordinal) const {
  std::optional<Event> found;
  visit(ordinal, ordinal, [&](Ordinal, const Event& event) { found = event; });
  return found;
}

}  // namespace gradblame::trace
