#include <doctest/doctest.h>
#include <sys/stat.h>

#include "analyzer/model/run_folders.h"
#include "tests/fuzz/judge_bytes.h"
#include "tests/unit/trace_fixtures.h"
#include "trace/writer.h"

using namespace gradblame::trace;
using doctest::Contains;
using fixtures::ScratchFolder;
using fixtures::Steps;

namespace {

const std::filesystem::path kData = GRADBLAME_TEST_DATA;

std::string written_steps(const Steps& script, uint64_t count) {
  const ScratchFolder folder;
  Steps steps = script;
  Writer writer(folder.path());
  for (uint64_t index = 0; index < count * Steps::kLength; ++index) writer.append(steps.next());
  return fixtures::bytes_of(writer.path());
}

std::string file_of(const std::string& payload) {
  const FileHeader header{.tail_state = 1ULL << 32};
  const BlockHeader block{static_cast<uint32_t>(payload.size()), checksum(payload)};
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) +
         std::string(reinterpret_cast<const char*>(&block), sizeof block) + payload;
}

}  // namespace

TEST_CASE("what is no trace is refused with the reason") {
  std::string bytes = written_steps({0, 0}, 1);
  CHECK_THROWS_WITH_AS(Trace::parse(""), Contains("too short"), FormatError);
  CHECK_THROWS_WITH_AS(Trace::parse(std::string(1000, 'x')), Contains("not a gradblame trace"), FormatError);
  CHECK_THROWS_WITH_AS(Trace::parse(bytes.substr(0, 1000)), Contains("truncated"), FormatError);
  bytes[offsetof(FileHeader, version)] = kFormatVersion + 1;
  CHECK_THROWS_WITH_AS(Trace::parse(bytes), Contains("upgrade gradblame"), FormatError);
}

TEST_CASE("a pipe is not waited for, and a file past the limit is not read") {
  const ScratchFolder folder;
  REQUIRE(mkfifo((folder.path() + "/pipe").c_str(), 0600) == 0);
  CHECK_THROWS_WITH_AS(Trace::open(folder.path() + "/pipe"), Contains("not a regular file"), FormatError);
  std::ofstream(folder.first_trace()).put('g');
  std::filesystem::resize_file(folder.first_trace(), Trace::kMaxFileSize + 1);
  CHECK_THROWS_WITH_AS(Trace::open(folder.first_trace()), Contains("larger than the limit"), FormatError);
}

TEST_CASE("damage ends a trace early, says so, and never changes an event") {
  const Steps script(3, 0.3);
  const std::string whole = written_steps(script, 100);
  const size_t first_block = sizeof(FileHeader) + Sink::kTailCapacity;
  REQUIRE(whole.size() > first_block);
  std::mt19937 chance(2);
  for (int trial = 0; trial < 40; ++trial) {
    std::string bytes = whole;
    const size_t place = first_block + chance() % (whole.size() - first_block);
    if (trial % 2 == 0) {
      bytes.resize(place);
    } else {
      bytes[place] = static_cast<char>(bytes[place] ^ (1 << (chance() % 8)));
    }
    const Trace trace = Trace::parse(bytes);
    CHECK(Contains("damaged").checkWith(trace.cut_short().c_str()));
    CHECK(fixtures::count_matching(trace, script) >= 0);
  }
}

TEST_CASE("damage to the tail or the header is told, or changes nothing") {
  const Steps script(3, 0.3);
  const std::string whole = written_steps(script, 100);
  const Ordinal end = Trace::parse(whole).end();
  FileHeader header;
  std::memcpy(&header, whole.data(), sizeof header);
  const auto committed = static_cast<uint32_t>(header.tail_state);
  REQUIRE(committed > 0);
  const auto flipped = [&](size_t place, size_t bit) {
    std::string bytes = whole;
    bytes[place + bit / 8] = static_cast<char>(bytes[place + bit / 8] ^ (1 << (bit % 8)));
    return Trace::parse(bytes);
  };
  std::mt19937 chance(3);
  for (int trial = 0; trial < 40; ++trial)
    CHECK(Contains("checksum").checkWith(flipped(sizeof header, chance() % (committed * 8UL)).cut_short().c_str()));
  for (const size_t field : {offsetof(FileHeader, tail_state), offsetof(FileHeader, tail_check)}) {
    for (size_t bit = 0; bit < 64; ++bit) {
      const Trace trace = flipped(field, bit);
      CHECK((trace.end() == end || !trace.cut_short().empty()));
    }
  }
}

TEST_CASE("a stack deeper than the limit is refused") {
  const ScratchFolder folder;
  Writer writer(folder.path());
  for (StackId stack = 0; stack <= kMaxStackDepth;) stack = writer.define(StackNode{.caller = stack});
  CHECK(Contains("deeper than the limit").checkWith(Trace::open(writer.path()).cut_short().c_str()));
}

TEST_CASE("a small file cannot stand for endless events") {
  std::string event(9, '\0'), chunk, payload("\1\1\0\0\0", 5);
  event[0] = static_cast<char>(Kind::Step);
  for (int index = 0; index < 256; ++index) chunk += event;
  for (int index = 0; index < 64; ++index) {
    append_varint(payload, (chunk.size() << 1) | 1);
    payload += chunk;
  }
  for (int index = 0; index < 20'000; ++index) payload.append("\0\x40", 2);
  CHECK_THROWS_WITH_AS(Trace::parse(file_of(payload)), Contains("more events than"), FormatError);
}

TEST_CASE("what a later release adds is passed over") {
  const std::string later_definition("\2\x63?", 3), later_kind("\x63\0\0\0\0\0\0\0\0", 9);
  std::string exit(1, static_cast<char>(Kind::Exit)), payload("\1\1\0\0", 4);
  append_varint(exit, (1U << 30) | (1U << 29));
  exit.append("\0\0\0\7\0\0\0", 7);
  append_text(exit, "\x63\2??\1\1\5");  // A later field, then the detail.
  append_text(payload, later_definition);
  append_varint(payload, ((later_kind.size() + exit.size()) << 1) | 1);
  const Trace trace = Trace::parse(file_of(payload + later_kind + exit));
  CHECK(trace.cut_short().empty());
  std::vector<std::tuple<Ordinal, Kind, uint64_t, StringId>> seen;
  trace.visit(1, trace.end(),
              [&](Ordinal at, const Event& each) { seen.emplace_back(at, each.kind, each.value, each.detail); });
  CHECK(seen == decltype(seen){{2, Kind::Exit, 7, 5}});
}

TEST_CASE("an operand keeps flags beyond the packed ones") {
  const ScratchFolder folder;
  Writer writer(folder.path());
  const std::vector<Operand> operands = {{1, Operand::kFloating}, {2, (1U << 12) | Operand::kWritten}};
  writer.append({.inputs = operands, .outputs = {operands[1]}});
  const Event read = Trace::open(writer.path()).event_at(1).value_or(Event{});
  CHECK(read.inputs == operands);
  CHECK(read.outputs == std::vector{operands[1]});
}

TEST_CASE("a job in each format opens whole, and gives its diagnosis") {
  std::string folder;
  SUBCASE("format 1") { folder = "format-1"; }
  SUBCASE("format 2") { folder = "format-2"; }
  const std::vector<gradblame::Job> jobs = gradblame::load_jobs({kData / folder});
  REQUIRE(jobs.size() == 1);
  CHECK(jobs[0].processes[0]->trace.observed(Observation::Branches) == (folder == "format-2"));
  const gradblame::Report report = gradblame::analyze(jobs[0]);
  CHECK(report.ranks.size() == 2);
  CHECK(report.not_judged.empty());
  REQUIRE(report.findings.size() == 1);
  CHECK(report.findings[0].cause.kind == gradblame::CauseKind::Detach);
  const gradblame::Frame* blamed = report.findings[0].cause.site.location();
  REQUIRE(blamed != nullptr);
  CHECK(Contains("fake.detach()").checkWith(blamed->source.at(blamed->line).c_str()));
}

TEST_CASE("the inputs that the fuzzer found are judged without harm") {
  for (const auto& entry : std::filesystem::directory_iterator(kData / "fuzzed")) {
    CAPTURE(entry.path().filename().string());
    CHECK_NOTHROW(gradblame::judge_bytes(fixtures::bytes_of(entry.path())));
  }
}
