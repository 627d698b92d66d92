// A job whose loops are skipped must come out as if every event had been read.
#include <doctest/doctest.h>

#include "analyzer/collectives/alignment.h"
#include "analyzer/model/run_folders.h"
#include "tests/unit/trace_fixtures.h"
#include "trace/loops.h"
#include "trace/writer.h"

namespace {

using namespace gradblame;

// One rank of a random training loop. With `never_repeats`, one op of each forward differs, which no landmark shows.
class RandomLoop {
 public:
  RandomLoop(const std::string& folder, unsigned seed, uint64_t rank, bool never_repeats)
      : writer_(folder), chance_(seed), rank_(rank), never_repeats_(never_repeats) {
    writer_.set_property(trace::kObservedKey, "changes values ");
    writer_.append({.kind = Kind::World, .value = rank, .other = 2});
    writer_.append({.kind = Kind::Group, .name = writer_.define("0"), .subject = 1, .value = rank, .other = 2});
    writer_.append({.kind = Kind::Reducer, .subject = 1, .value = 1, .inputs = weights(0, kWeights)});
    for (const uint32_t optimizer : {1, 2})
      writer_.append({.kind = Kind::Optimizer, .subject = optimizer, .inputs = held_by(optimizer)});
  }

  void train(int stages) {
    for (int stage = 0; stage < stages; ++stage) {
      const Habits habits{1 + chance_() % 3, chance_() % 4,      1 + chance_() % kWeights,
                          chance_() % 3 * 5, chance_() % 2 == 0, chance_() % 4 == 0};
      writer_.append({.kind = Kind::ValuesLag, .value = chance_() % 2 * 3});
      for (uint64_t step = 0, steps = chance_() % 150; step < steps; ++step) make_step(habits, step);
      // A reading that comes very late changes a backward in the middle of a loop.
      if (chance_() % 4 == 0)
        writer_.append({.kind = Kind::LossValues, .subject = Operand::kNaN, .value = 1 + chance_() % 500});
    }
  }

  void call(trace::StringId op, uint64_t bytes, uint64_t peer = 0) {
    writer_.append({.kind = Kind::Collective, .name = op, .subject = 1, .value = bytes, .other = peer});
  }
  void reduce(uint64_t bytes) { call(all_reduce_, bytes); }

 private:
  static constexpr TensorId kWeights = 4;

  struct Habits {
    uint64_t backwards, optimizers, reached, logging_interval;
    bool sends, has_zeros;
  };

  static std::vector<Operand> weights(TensorId first, TensorId end) {
    std::vector<Operand> operands;
    operands.reserve(end - first);
    for (TensorId id = first; id < end; ++id)
      operands.push_back({id + 1, Operand::kLasting | Operand::kRequiresGrad | Operand::kGradient});
    return operands;
  }
  static std::vector<Operand> held_by(uint32_t optimizer) {
    return optimizer == 1 ? weights(0, 2) : weights(2, kWeights);
  }

  void make_step(const Habits& habits, uint64_t step) {
    for (uint64_t turn = 0; turn < habits.backwards; ++turn) {
      writer_.append({.value = never_repeats_ ? writer_.next_ordinal() : 0});
      if (habits.sends) call(rank_ == 0 ? send_ : receive_, 8, 2 - rank_);
      writer_.append({.kind = Kind::Armed, .subject = 1});
      writer_.append({.kind = Kind::BackwardBegin, .other = 1});
      for (const Operand& weight : weights(0, habits.reached)) {
        writer_.append({.kind = Kind::Gradient, .value = turn == 0 ? 1U : 0U, .other = 1, .inputs = {weight}});
        if (habits.has_zeros)
          writer_.append(
              {.kind = Kind::GradientValues, .value = 1, .inputs = {{weight.id, Operand::kLasting | Operand::kZero}}});
        writer_.append({.kind = Kind::Marked, .subject = 1, .inputs = {weight}});
      }
      reduce(16);
      writer_.append({.kind = Kind::Reduced, .subject = 1});
      writer_.append({.kind = Kind::BackwardEnd, .other = 1});
    }
    for (const uint32_t optimizer : {1, 2}) {
      if ((habits.optimizers & optimizer) != 0)
        writer_.append({.kind = Kind::Step, .subject = optimizer, .inputs = held_by(optimizer)});
    }
    if (habits.logging_interval != 0 && step % habits.logging_interval == 0) reduce(4);
  }

  trace::Writer writer_;
  std::mt19937_64 chance_;
  uint64_t rank_;
  bool never_repeats_;
  trace::StringId all_reduce_ = writer_.define("c10d::allreduce_"), send_ = writer_.define("c10d::send"),
                  receive_ = writer_.define("c10d::recv_");
};

// Its ranks disagree in one call, between two long stages.
Job random_job(const trace::fixtures::ScratchFolder& folder, unsigned seed, bool never_repeats) {
  for (const uint64_t rank : {0, 1}) {
    RandomLoop loop(folder.path(), seed, rank, never_repeats);
    loop.train(1 + static_cast<int>(seed % 5));
    loop.reduce(100 + rank);
    loop.train(static_cast<int>(seed % 3));
  }
  return std::move(load_jobs({folder.path()}).at(0));
}

template <class Element>
bool are_equal(const Folded<Element>& one, const Folded<Element>& other) {
  return std::equal(one.begin(), one.end(), other.begin(), other.end());
}

std::vector<std::pair<std::string, uint64_t>> mismatches_of(const Job& job) {
  std::vector<std::pair<std::string, uint64_t>> found;
  for (const Channel& channel : channels_of(job)) {
    for (const Lane& lane : channel.lanes) {
      for (const LaneCall& call : lane.calls) found.emplace_back("", call.index * lane.count() + call.number);
    }
    if (const std::optional<Mismatch> mismatch = first_mismatch(channel))
      found.emplace_back(channel.key, mismatch->number);
  }
  return found;
}

}  // namespace

TEST_CASE("skipping a loop's turns changes nothing") {
  size_t stored = 0, all = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    const trace::fixtures::ScratchFolder one, other;
    const Job skipped = random_job(one, seed, false), read = random_job(other, seed, true);
    REQUIRE(skipped.processes.size() == 2);
    const Process &folded = *skipped.processes[0], &plain = *read.processes[0];
    REQUIRE(plain.backwards.representatives().size() == plain.backwards.size());
    CHECK(static_cast<const Totals&>(folded) == plain);
    CHECK(folded.work == plain.work);
    CHECK(are_equal(folded.backwards, plain.backwards));
    CHECK(are_equal(folded.steps, plain.steps));
    CHECK(are_equal(folded.reductions, plain.reductions));
    CHECK(are_equal(folded.collectives, plain.collectives));
    const auto found = mismatches_of(skipped);
    CHECK(found == mismatches_of(read));
    CHECK(std::ranges::count_if(found, [](const auto& each) { return !each.first.empty(); }) == 1);
    stored += folded.backwards.representatives().size();
    all += folded.backwards.size();
  }
  CHECK(stored < all * 2 / 3);
}

TEST_CASE("of nested loops, those that save more are taken") {
  const auto nested = [](size_t inner, size_t outer) {
    std::vector<uint32_t> items;
    for (size_t turn = 0; turn < outer; ++turn) {
      items.push_back(1);
      items.insert(items.end(), inner, 0);
    }
    return trace::find_loops(items, [](uint32_t) { return true; });
  };
  CHECK(nested(9, 1000) == std::vector<trace::Loop>{{0, 10, 1000}});
  CHECK(nested(500, 10).size() == 10);
  CHECK(nested(500, 10).back() == trace::Loop{9 * 501 + 1, 1, 500});
  CHECK(nested(500, 3).size() == 3);
}

TEST_CASE("a payload is read from the file, unless that has changed") {
  const trace::fixtures::ScratchFolder folder;
  trace::Writer writer(folder.path());
  const std::string first(100'000, 'a'), second(100'000, 'b');
  for (const std::string& payload : {first, second, first, std::string("in the tail")})
    writer.append({.kind = Kind::Audit, .payload = payload});
  const trace::Trace read = trace::Trace::open(writer.path());
  CHECK(read.payload_at(2) == second);
  CHECK(read.payload_at(3) == first);
  CHECK(read.payload_at(4) == "in the tail");
  std::filesystem::resize_file(writer.path(), std::filesystem::file_size(writer.path()) - 50'000);
  CHECK_THROWS_AS(read.payload_at(2), trace::FormatError);
}
