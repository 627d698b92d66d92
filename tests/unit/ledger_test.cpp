#include "analyzer/ledger/ledger.h"

#include <doctest/doctest.h>

#include <bit>
#include <cmath>
#include <numeric>

#include "analyzer/model/run_folders.h"
#include "runtime/ledger/key.h"
#include "tests/unit/trace_fixtures.h"
#include "trace/writer.h"

namespace {

using gradblame::runtime::ledger::Key;
using gradblame::runtime::ledger::kSampleSize;
using gradblame::trace::AuditEntry;
using gradblame::trace::AuditRole;
using gradblame::trace::Kind;
using gradblame::trace::Operand;
using Sample = std::vector<double>;

double as_bfloat16(double number) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(number));
  return std::bit_cast<float>((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000);
}

std::vector<float> sketch_of(const Sample& sample, const Key& key) {
  std::vector<uint8_t> slots(sample.size());
  std::iota(slots.begin(), slots.end(), 0);
  return key.sketch(slots, sample, std::ssize(sample));
}

// One step of a data-parallel job in bfloat16: each rank adds up its micro-batches, and a ring averages the ranks.
struct SimulatedStep {
  uint32_t ranks, micro_batches, tensors;
  std::optional<std::pair<uint32_t, uint32_t>> dropped{};  // A rank and its micro-batch.
  double common = 0.3;                                     // How much of each gradient is the same in all backwards.

  gradblame::Job recorded_in(const std::string& folder, unsigned seed) const {
    const Key key(std::to_string(seed));
    std::mt19937 chance(seed);
    std::vector<std::vector<AuditEntry>> entries(ranks, {{.role = AuditRole::Begin, .at = 1}});
    for (uint32_t tensor = 1; tensor <= tensors; ++tensor) add_tensor(tensor, key, chance, entries);
    std::filesystem::create_directories(folder + "/run-1");
    for (uint32_t rank = 0; rank < ranks; ++rank) write(folder + "/run-1", rank, entries[rank]);
    return std::move(gradblame::load_jobs({folder}).at(0));
  }

 private:
  static constexpr uint64_t kFirstBackward = 3;  // After World and Optimizer. Each has a beginning and an end.

  void add_tensor(uint32_t tensor, const Key& key, std::mt19937& chance,
                  std::vector<std::vector<AuditEntry>>& entries) const {
    std::uniform_real_distribution<double> number(-1, 1);
    const double scale = std::exp2(8 * number(chance));
    Sample shared(kSampleSize), mean(kSampleSize), gradient(kSampleSize);
    for (double& each : shared) each = common * number(chance);
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      Sample sum(kSampleSize);
      for (uint32_t turn = 0; turn < micro_batches; ++turn) {
        for (size_t index = 0; index < sum.size(); ++index) {
          gradient[index] = as_bfloat16(scale * (shared[index] + number(chance)));
          if (dropped != std::pair(rank, turn)) sum[index] = as_bfloat16(sum[index] + gradient[index]);
        }
        entries[rank].push_back({.role = AuditRole::Arrival,
                                 .at = kFirstBackward + uint64_t{2} * turn + 1,
                                 .parameter = tensor,
                                 .numbers = sketch_of(gradient, key)});
      }
      for (size_t index = 0; index < sum.size(); ++index)
        mean[index] = as_bfloat16(mean[index] + as_bfloat16(sum[index] / ranks));
    }
    for (std::vector<AuditEntry>& own : entries)
      own.push_back({.role = AuditRole::Applied,
                     .flags = gradblame::trace::audit_flag::kIsGrad,
                     .at = kFirstBackward + uint64_t{2} * micro_batches,
                     .parameter = tensor,
                     .buffer = 1 + tensor,
                     .subject = 1,
                     .numbers = sketch_of(mean, key)});
  }

  void write(const std::string& run, uint32_t rank, std::vector<AuditEntry>& entries) const {
    gradblame::trace::Writer writer(run);
    std::vector<Operand> held;
    for (uint32_t tensor = 1; tensor <= tensors; ++tensor)
      held.push_back({tensor, Operand::kLasting | Operand::kRequiresGrad | Operand::kGradient});
    writer.append({.kind = Kind::World, .value = rank, .other = ranks});
    writer.append({.kind = Kind::Optimizer, .subject = 1, .inputs = held});
    for (uint32_t turn = 0; turn < micro_batches; ++turn) {
      writer.append({.kind = Kind::BackwardBegin});
      writer.append({.kind = Kind::BackwardEnd});
    }
    std::ranges::stable_sort(entries, {}, &AuditEntry::at);
    entries.push_back(
        {.role = AuditRole::End, .at = writer.append({.kind = Kind::Step, .subject = 1, .inputs = held}) + 1});
    writer.append({.kind = Kind::Audit, .payload = gradblame::trace::encode_audit(entries)});
    writer.append({.kind = Kind::Exit});
  }
};

// The backwards that did not enter the step. All others must have done so with the ring's coefficient.
std::vector<std::pair<uint32_t, uint32_t>> absent_from(const SimulatedStep& step, unsigned seed) {
  const gradblame::trace::fixtures::ScratchFolder folder;
  const gradblame::Job job = step.recorded_in(folder.path(), seed);
  const gradblame::ledger::Account* account = gradblame::ledger::ledger_of(job).steps().at(0).main_account();
  REQUIRE(account != nullptr);
  REQUIRE(account->parameters.size() == step.tensors);
  REQUIRE(account->shares.size() == step.ranks * step.micro_batches);
  std::vector<std::pair<uint32_t, uint32_t>> absent;
  for (const gradblame::ledger::Share& share : account->shares) {
    if (account->is_absent(share)) {
      absent.emplace_back(share.process->rank, share.backward);
    } else {
      CHECK(share.coefficient * step.ranks == doctest::Approx(1).epsilon(0.02));
    }
  }
  return absent;
}

}  // namespace

TEST_CASE("one dropped backward of 1,024 shows in bfloat16") {
  CHECK(absent_from({64, 16, 78, std::pair(41U, 5U)}, 1) == std::vector{std::pair(41U, 5U)});
  CHECK(absent_from({64, 16, 78}, 2).empty());
}

TEST_CASE("a dropped backward is found, and no other, in jobs of any shape") {
  for (unsigned seed = 0; seed < 24; ++seed) {
    std::mt19937 chance(seed);
    const auto below = [&](uint32_t end) { return static_cast<uint32_t>(chance() % end); };
    SimulatedStep step{1U << below(4), 2 + below(12), 8 + below(24)};
    step.common = 0.4 * below(4);
    if (seed % 3 != 0) step.dropped = {below(step.ranks), below(step.micro_batches)};
    CAPTURE(seed);
    CHECK(absent_from(step, seed) == (step.dropped ? std::vector{*step.dropped} : decltype(absent_from(step, seed))()));
  }
}

TEST_CASE("audit entries come back as they were written, and a cut or a changed byte never crashes the reader") {
  std::mt19937 chance(0);
  std::vector<AuditEntry> entries;
  for (uint32_t index = 0; index < 60; ++index) {
    const auto sometimes = [&] { return static_cast<uint32_t>(chance() % 2 * chance()); };
    entries.push_back({static_cast<AuditRole>(chance() % 13), static_cast<uint8_t>(chance()), 1 + index / 3,
                       chance() % 3, sometimes(), sometimes(), sometimes(), sometimes(), sometimes(),
                       std::vector<uint32_t>(chance() % 3, 7), std::vector<float>(chance() % 3 * 8, 0.5)});
  }
  const std::string bytes = gradblame::trace::encode_audit(entries);
  CHECK(gradblame::trace::decode_audit(bytes) == entries);
  size_t refused = 0;
  for (size_t place = 0; place < bytes.size(); ++place) {
    std::string damaged = bytes.substr(0, place + 1);
    damaged[chance() % damaged.size()] = static_cast<char>(chance());
    try {
      gradblame::trace::decode_audit(damaged);
    } catch (const gradblame::trace::FormatError&) {
      ++refused;
    }
  }
  CHECK(refused > bytes.size() / 2);
}

TEST_CASE("a key's sample has distinct places all over a tensor, and another key gives other sketches") {
  const Key key("one"), other("two");
  for (const int64_t count : {int64_t{257}, int64_t{1000}, int64_t{1} << 40}) {
    for (int64_t slot = 1; slot < kSampleSize; ++slot)
      REQUIRE(key.position(slot - 1, count) < key.position(slot, count));
    CHECK(key.position(kSampleSize - 1, count) < count);
    CHECK(key.position(kSampleSize - 1, count) > count * 9 / 10);
  }
  const Sample sample{1, -2, 3};
  CHECK(sketch_of(sample, key) == sketch_of(sample, Key("one")));
  CHECK(sketch_of(sample, key) != sketch_of(sample, other));
  CHECK(key.fingerprint() != other.fingerprint());
}
