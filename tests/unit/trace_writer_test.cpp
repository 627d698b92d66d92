#include <doctest/doctest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "runtime/core/session.h"
#include "tests/unit/trace_fixtures.h"
#include "trace/snapshot.h"
#include "trace/writer.h"

using namespace gradblame::trace;
using fixtures::ScratchFolder;
using fixtures::Steps;

namespace {

void write_steps(Writer& writer, Steps& steps, uint64_t count) {
  for (uint64_t index = 0; index < count * Steps::kLength; ++index) writer.append(steps.next());
}

}  // namespace

TEST_CASE("decoding gives back the raw stream") {
  for (unsigned seed = 0; seed < 6; ++seed) {
    const ScratchFolder folder;
    const Steps script(seed, seed * 0.02);
    Steps steps = script;
    Writer writer(folder.path(), {.use_mapping = seed % 2 == 0});
    write_steps(writer, steps, 150);
    const Trace trace = Trace::open(writer.path());
    CHECK(trace.cut_short().empty());
    CHECK(fixtures::count_matching(trace, script) == 150 * Steps::kLength);
  }
}

TEST_CASE("a repeated step takes a few bytes") {
  const ScratchFolder folder;
  Steps steps(0, 0);
  Writer writer(folder.path());
  write_steps(writer, steps, 100);
  const uint64_t early = std::filesystem::file_size(writer.path());
  write_steps(writer, steps, 1000);
  CHECK(std::filesystem::file_size(writer.path()) - early < 1000 * 10);
}

TEST_CASE("an event larger than the tail is kept") {
  const ScratchFolder folder;
  Event huge{.kind = Kind::Optimizer};
  for (TensorId id = 1; id < 100'000; ++id) huge.inputs.push_back({id, Operand::kLasting});
  Writer writer(folder.path());
  writer.append(huge);
  CHECK(Trace::open(writer.path()).event_at(1) == huge);
}

TEST_CASE("a writer never takes another's file") {
  const ScratchFolder folder;
  CHECK(Writer(folder.path()).path() != Writer(folder.path()).path());
}

TEST_CASE("the cap drops whole steps, and keeps the start and the end") {
  const ScratchFolder folder;
  const Steps script(1, 0.5);
  Steps steps = script;
  Writer writer(folder.path(), {.max_size = 2U << 20});
  write_steps(writer, steps, 1400);
  const Trace trace = Trace::open(writer.path());
  CHECK(std::filesystem::file_size(writer.path()) <= 2U << 20);
  const int64_t kept = fixtures::count_matching(trace, script);
  CHECK(kept > 0);
  CHECK(kept < 1400 * Steps::kLength);
  CHECK(kept % Steps::kLength == 0);
  for (const Ordinal ordinal : {Ordinal{1}, writer.next_ordinal() - 1}) CHECK(trace.event_at(ordinal));
  uint64_t step_count = 0;
  trace.visit_landmarks([&](Ordinal, const Event&) { ++step_count; },
                        [&](const Tallies& tallies) {
                          step_count = tallies.at({Kind::Step, 1});
                        },
                        [](uint64_t, uint64_t) { return false; });
  CHECK(step_count == 1400);
}

TEST_CASE("what a dropped step defined or declared stays") {
  constexpr uint32_t kModules = 300;
  const ScratchFolder folder;
  Steps steps(1, 0.5);
  Writer writer(folder.path(), {.max_size = 1U << 20});
  for (uint32_t module = 1; module <= kModules; ++module) {
    writer.append({.kind = Kind::Module, .name = writer.define(std::to_string(module)), .subject = module});
    write_steps(writer, steps, 5);
  }
  const Trace trace = Trace::open(writer.path());
  CHECK(trace.cut_short() == "");
  CHECK(std::filesystem::file_size(writer.path()) <= 1U << 20);
  uint32_t seen = 0;
  trace.visit_landmarks_of({Kind::Module}, [&](Ordinal, const Event& event) {
    CHECK(event.subject == ++seen);
    CHECK(trace.text(event.name) == std::to_string(seen));
  });
  CHECK(seen == kModules);
}

TEST_CASE("a kill at any moment loses no event that was appended") {
  auto* appended = static_cast<std::atomic<uint64_t>*>(
      mmap(nullptr, sizeof(uint64_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  std::mt19937 chance(1);
  for (unsigned seed = 0; seed < 12; ++seed) {
    const ScratchFolder folder;
    const Steps script(seed, 0.3);
    *appended = 0;
    const pid_t child = fork();
    if (child == 0) {
      Writer writer(folder.path(), {.max_size = 1U << 20});
      for (Steps steps = script;;) *appended = writer.append(steps.next());
    }
    for (const uint64_t moment = 1 + chance() % 120'000; *appended < moment;) std::this_thread::yield();
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    const Trace trace = Trace::open(folder.first_trace());
    CHECK(trace.cut_short() == "");
    CHECK(trace.life() == Life::Ended);
    CHECK(trace.end() > *appended);
    CHECK(fixtures::count_matching(trace, script) > 0);
  }
  munmap(appended, sizeof(uint64_t));
}

TEST_CASE("threads share one session, and each keeps its order") {
  using namespace gradblame::runtime;
  constexpr uint32_t kThreads = 4;
  constexpr uint64_t kEvents = 5000;
  const ScratchFolder folder;
  begin_session({.folder = folder.path()});
  std::vector<std::thread> threads;
  for (uint32_t number = 0; number < kThreads; ++number) {
    threads.emplace_back([number] {
      for (uint64_t index = 0; index < kEvents; ++index) {
        with_session([&](Session& session) {
          session.emit({.name = session.intern(std::to_string(index % 9)), .subject = number, .value = index});
        });
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  end_session();
  std::vector<uint64_t> next(kThreads);
  const Trace trace = Trace::open(folder.first_trace());
  trace.visit(1, trace.end() - 2, [&](Ordinal, const Event& event) {
    if (event.value == next[event.subject]) ++next[event.subject];
  });
  CHECK(next == std::vector<uint64_t>(kThreads, kEvents));
}

TEST_CASE("an error inside the recorder ends the session, and the trace says why") {
  using namespace gradblame::runtime;
  const ScratchFolder folder;
  begin_session({.folder = folder.path()});
  with_session([](Session& session) {
    session.emit({});
    throw std::runtime_error("a test's own failure");
  });
  CHECK(!recording());
  CHECK(Trace::open(folder.first_trace()).cut_short() == "a test's own failure");
}

TEST_CASE("a step's numbers come back, and take at most 24 bytes") {
  constexpr uint32_t kSteps = 50'000, kFirstStep = 2'000'000;
  const ScratchFolder folder;
  Writer writer(folder.path(), {});
  const size_t before = std::filesystem::file_size(writer.path());
  std::vector<StepNumbers> written;
  for (uint32_t step = kFirstStep; step < kFirstStep + kSteps; ++step) {
    const auto number = static_cast<float>(step);
    written.push_back(
        {1, step, 1 / number, number, step % 100 != 0 ? std::optional(1.0F) : std::nullopt, 1e-3F, step % 2 == 0});
    writer.add_numbers(written.back());
  }
  std::vector<StepNumbers> read;
  Trace::open(writer.path()).visit_step_numbers([&](const StepNumbers& each) { read.push_back(each); });
  CHECK(read == written);
  CHECK(std::filesystem::file_size(writer.path()) - before <= 24 * kSteps);
}

TEST_CASE("a snapshot comes back, and one that is cut short is refused or loses whole entries") {
  std::mt19937 chance(0);
  std::vector<SnapshotEntry> entries;
  for (uint32_t index = 0; index < 40; ++index) {
    entries.push_back({static_cast<SnapshotRole>(chance() % 9), static_cast<uint8_t>(chance()), chance(), chance(),
                       chance(), chance()});
    if (index > 0) entries.back().sources = {static_cast<uint32_t>(chance() % index), index - 1};
    entries.back().numbers.assign(chance() % 17, static_cast<float>(chance()));
  }
  const std::string bytes = encode_snapshot(entries);
  CHECK(decode_snapshot(bytes).size() == entries.size());
  size_t whole = 0;
  for (size_t size = 0; size <= bytes.size(); ++size) {
    try {
      const std::string again = encode_snapshot(decode_snapshot(bytes.substr(0, size)));
      CHECK(again == bytes.substr(0, size));
      ++whole;
    } catch (const FormatError&) {
      continue;
    }
  }
  CHECK(whole == entries.size() + 1);
}

TEST_CASE("a trace's ends can be read alone, with the declarations from between them") {
  const ScratchFolder folder;
  Steps steps(1, 1);
  Writer writer(folder.path(), {.max_size = 16 << 20});
  write_steps(writer, steps, 1500);
  writer.append({.kind = Kind::Module, .name = writer.define("Head"), .subject = 7});
  write_steps(writer, steps, 1500);
  const Trace whole = Trace::open(writer.path());
  const Trace ends = Trace::open(writer.path(), std::make_shared<Pool>(), Extent::Ends);
  uint64_t step_count = 0, steps_read = 0;
  std::string_view declared;
  const auto note = [&](Ordinal, const Event& event) {
    if (event.kind == Kind::Module) declared = ends.text(event.name);
    for (uint64_t* count : {&step_count, &steps_read}) *count += event.kind == Kind::Step ? 1 : 0;
  };
  ends.visit_landmarks(
      note,
      [&](const Tallies& tallies) {
        step_count = tallies.at({Kind::Step, 1});
      },
      [](uint64_t, uint64_t) { return false; });
  CHECK(ends.cut_short().empty());
  CHECK(declared == "Head");
  CHECK(step_count == 3000);
  CHECK(steps_read < 1000);
  for (const Ordinal ordinal : {Ordinal{1}, whole.end() - 2}) CHECK(ends.event_at(ordinal) == whole.event_at(ordinal));
}
