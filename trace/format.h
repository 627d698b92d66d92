// The layout that the writer and the reader share.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "trace/event.h"

namespace gradblame::trace {

inline constexpr uint32_t kFormatVersion = 2;
inline constexpr std::string_view kExtension = ".gbt";
inline constexpr uint32_t kMaxStackDepth = 4096;
inline constexpr uint32_t kMaxChunkEvents = 256;
inline constexpr std::array<char, 8> kMagic = {'g', 'r', 'a', 'd', 'b', 'l', 'm', '\n'};

// The statements that begin within so many lines below a frame are embedded with it.
inline constexpr uint32_t kLinesAfterFrame = 12;

// Stands in embedded source for a literal or a statement that is not kept.
inline constexpr std::string_view kLeftOut = "\u2026";
// These stand for each byte of a literal, on a line whose columns a frame refers to.
inline constexpr char kTextMask = '*', kDigitMask = '_';

// The property that is set if a file's text is missing because it was saved after its code was loaded.
inline std::string changed_file_key(StringId file) { return "changed:" + std::to_string(file); }
inline std::string checksum_key(uint32_t file) { return "checksum " + std::to_string(file); }  // Of its bytes.
// Set for source that cannot be edited: a file that is read-only, or what is no file, such as a notebook's cell.
inline std::string access_key(StringId file) { return "access " + std::to_string(file); }
inline constexpr const char* kReadOnly = "read";
inline constexpr const char* kNoFile = "none";

// The property that holds the version of an installed package, by the name under which it is imported.
inline std::string version_key(std::string_view package) { return "version " + std::string(package); }

// Begins the name of an Unobserved event for a wrapper that was built before recording began.
inline constexpr std::string_view kEarlier = "earlier ";
// Likewise for a kind of device whose values are not read.
inline constexpr std::string_view kValuesOn = "values on ";

// What a recorder may or may not be able to see. The property "observed" lists the words of those that it did.
enum class Observation : uint8_t {
  SavedReads,
  Switches,
  Reducer,
  Branches,
  GradientHistory,
  Values,
  Changes,
  Audits,
  StepNumbers
};
inline constexpr auto kObservationWords =
    std::to_array<std::string_view>({"saved-reads", "switches", "reducer", "branches", "gradient-history", "values",
                                     "changes", "audits", "step-numbers"});
inline constexpr const char* kObservedKey = "observed";
inline constexpr const char* kBranchesLostKey = "branches_lost";  // Set if the program took the means to see them.

inline void add_observation(std::map<std::string, std::string>& properties, Observation observation) {
  properties[kObservedKey].append(kObservationWords.at(static_cast<size_t>(observation))).append(" ");
}

// A file is this header, `tail_capacity` bytes of records not yet published, then blocks.
struct FileHeader {
  std::array<char, 8> magic = kMagic;
  uint32_t version = kFormatVersion;
  uint32_t tail_capacity = 0;
  uint64_t tail_state = 0;  // The number of the block that the tail will become << 32 | its committed bytes.
  std::array<char, 224> stop_reason{};
  uint64_t tail_check = 0;  // The checksum of the tail's first bytes << 32 | how many. Older recorders left it 0.
};
static_assert(sizeof(FileHeader) == 256);

struct BlockHeader {
  uint32_t size = 0;
  uint32_t checksum = 0;
};

enum class Definition : uint8_t { String, Frame, Stack, Source, Property, StepNumbers };

// How many backwards, steps and collectives of each group came before a segment, so that ranks still align
// after older segments were dropped.
using Tallies = std::map<std::pair<Kind, uint32_t>, uint64_t>;

inline bool is_tallied(const Event& event) {
  return event.kind == Kind::Collective || event.kind == Kind::Step ||
         (event.kind == Kind::BackwardBegin && !event.has(flag::kInBackward));
}

}  // namespace gradblame::trace
