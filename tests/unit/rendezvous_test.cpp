#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>

#include "analyzer/model/run_folders.h"
#include "analyzer/rules/analyze.h"
#include "tests/unit/trace_fixtures.h"
#include "trace/writer.h"

namespace {

namespace fs = std::filesystem;
using gradblame::trace::Kind;
using Properties = std::map<std::string, std::string>;
using Runs = std::set<int>;

// An output folder that several machines share.
class SharedFolder {
 public:
  fs::path run(int number) const { return fs::path(folder_.path()) / ("run-" + std::to_string(number)); }

  void add(int number, uint64_t rank, double second, const std::string& store = "node0:29500", Properties more = {}) {
    fs::create_directories(run(number));
    gradblame::trace::Writer writer(run(number));
    more.insert({{"store", store}, {"joined_at", std::to_string(static_cast<int64_t>(second * 1000))}});
    for (const auto& [key, value] : more) writer.set_property(key, value);
    writer.append({.kind = Kind::World, .value = rank, .other = world_size});
    if (!more.contains("process")) writer.append({.kind = Kind::Exit});
  }

  std::vector<gradblame::Job> jobs(int number) const { return gradblame::load_jobs({folder_.path()}, number); }
  Runs joined_to(int number) const { return jobs(number).back().runs; }

  bool is_called_ambiguous(int number) const {
    const auto gaps = gradblame::analyze(jobs(number).back()).not_judged;
    return std::ranges::any_of(gaps, [](const auto& gap) { return gap.kind == gradblame::GapKind::AmbiguousJob; });
  }

  uint64_t world_size = 2;

 private:
  gradblame::trace::fixtures::ScratchFolder folder_;
};

}  // namespace

TEST_CASE("two jobs with one port are told apart by their stores") {
  SharedFolder shared;
  shared.add(1, 0, 10, "10.0.0.1:29500");
  shared.add(2, 0, 10, "10.0.0.2:29500");
  shared.add(3, 1, 10, "10.0.0.1:29500");
  CHECK(shared.joined_to(2) == Runs{2});
  shared.add(4, 1, 10, "10.0.0.2:29500");
  CHECK(shared.joined_to(1) == Runs{1, 3});
  CHECK(shared.joined_to(4) == Runs{2, 4});
}

TEST_CASE("localhost is another place on each machine") {
  SharedFolder shared;
  shared.add(1, 0, 10, "localhost:29500", {{"host", "a"}});
  shared.add(2, 1, 10, "localhost:29500", {{"host", "b"}});
  CHECK(shared.joined_to(1) == Runs{1});
}

TEST_CASE("one store may go by several names") {
  for (const char* name : {"localhost:29500", "node0.cluster:29500"}) {
    SharedFolder shared;
    shared.add(1, 0, 10, name);
    shared.add(2, 1, 11, "node0:29500");
    CHECK(shared.joined_to(1) == Runs{1, 2});
  }
}

TEST_CASE("nodes that count their restarts and steps differently are one job") {
  SharedFolder shared;
  shared.add(1, 0, 10, "node0:29500", {{"TORCHELASTIC_RESTART_COUNT", "0"}, {"SLURM_STEP_ID", "0"}});
  shared.add(2, 1, 10, "node0:29500", {{"TORCHELASTIC_RESTART_COUNT", "0"}, {"SLURM_STEP_ID", "1"}});
  shared.add(1, 0, 70, "node0:29500", {{"TORCHELASTIC_RESTART_COUNT", "1"}, {"SLURM_STEP_ID", "0"}});
  shared.add(3, 1, 70, "node0:29500", {{"TORCHELASTIC_RESTART_COUNT", "0"}, {"SLURM_STEP_ID", "2"}});
  REQUIRE(shared.jobs(1).size() == 2);
  CHECK(shared.jobs(1)[0].runs == Runs{1, 2});
  CHECK(shared.jobs(1)[1].runs == Runs{1, 3});
}

TEST_CASE("a rank goes with the attempt that it arrived with") {
  SharedFolder shared;
  shared.add(1, 0, 10);
  shared.add(2, 1, 100);
  shared.add(3, 0, 101);
  CHECK(shared.joined_to(1) == Runs{1});
  CHECK(shared.joined_to(3) == Runs{2, 3});
}

TEST_CASE("where the evidence does not decide, the parts stay apart and the report says so") {
  SharedFolder shared;
  SUBCASE("two attempts are as near") {
    shared.add(1, 0, 10);
    shared.add(2, 1, 20);
    shared.add(3, 0, 31);
  }
  SUBCASE("a name and an address") {
    shared.add(1, 0, 10, "node0:29500");
    shared.add(2, 1, 10, "10.0.0.1:29500");
  }
  CHECK(shared.joined_to(2) == Runs{2});
  CHECK(shared.is_called_ambiguous(2));
  CHECK(gradblame::load_jobs({shared.run(1), shared.run(2)}).back().is_whole());
}

TEST_CASE("jobs that follow each other are never mixed, whatever the order of their folders") {
  for (unsigned seed = 0; seed < 10; ++seed) {
    std::mt19937 chance(seed);
    SharedFolder shared;
    shared.world_size = 2 + chance() % 3;
    std::vector<int> numbers(3 * shared.world_size);
    std::iota(numbers.begin(), numbers.end(), 1);
    std::ranges::shuffle(numbers, chance);
    std::vector<Runs> jobs(3);
    for (size_t index = 0; index < numbers.size(); ++index) {
      const size_t job = index / shared.world_size;
      shared.add(numbers[index], index % shared.world_size, static_cast<double>(job * 30 + chance() % 25));
      jobs[job].insert(numbers[index]);
    }
    for (const Runs& job : jobs) CHECK(shared.joined_to(*job.begin()) == job);
  }
}

TEST_CASE("a silent rank on another machine is dead only once its own run says so") {
  SharedFolder shared;
  shared.add(1, 0, 10, "node0:29500", {{"process", gradblame::trace::own_identity()}});
  shared.add(2, 1, 10, "node0:29500", {{"process", "another-boot/pid:[1] 1 1"}});
  const auto states = [&] {
    const gradblame::Report report = gradblame::analyze(shared.jobs(1).back());
    return name_of(report.ranks[0].state) + " " + name_of(report.ranks[1].state);
  };
  CHECK(states() == "running unknown");
  std::ofstream(shared.run(2) / gradblame::CommandEnd::kFileName)
      << gradblame::CommandEnd{.signal = 9, .traces = {"process-1.gbt"}}.serialize();
  CHECK(states() == "running killed");
}
