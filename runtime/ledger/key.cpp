#include "runtime/ledger/key.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>

namespace gradblame::runtime::ledger {
namespace {

std::string random_secret() {
  constexpr int kWords = 8;
  std::random_device device;
  std::string secret;
  for (int word = 0; word < kWords; ++word) secret += std::to_string(device());
  return secret;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::filesystem::path key_file() {
  const std::filesystem::path configured = variable("XDG_CONFIG_HOME"), home = variable("HOME");
  if (configured.is_absolute()) return configured / "gradblame/key";
  return home.is_absolute() ? home / ".config/gradblame/key" : std::filesystem::path();
}

std::string first_line_of(const std::filesystem::path& path) {
  std::string line;
  std::getline(std::ifstream(path) >> std::ws, line);
  return line.substr(0, line.find_last_not_of(" \t\r") + 1);
}

// Ranks start together. A link is made whole or not at all, so they all read the first one's.
void offer_secret(const std::filesystem::path& path, const std::string& secret) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  if (file < 0) return;
  const bool is_written = write(file, secret.data(), secret.size()) == std::ssize(secret);
  if (close(file) == 0 && is_written) std::filesystem::create_hard_link(draft, path, ignored);
  std::filesystem::remove(draft, ignored);
}

// Where none can be kept, the process has one of its own, and its sketches are compared with no other's.
std::string users_secret() {
  if (std::string given = variable("GRADBLAME_KEY"); !given.empty()) return given;
  const std::filesystem::path path = key_file();
  if (!path.empty() && first_line_of(path).empty()) offer_secret(path, random_secret() + "\n");
  const std::string kept = first_line_of(path);
  return kept.empty() ? random_secret() : kept;
}

// The standard fixes what these two give, so machines with other compilers agree.
std::mt19937 generator_for(const std::string& secret, char purpose) {
  std::vector<uint8_t> bytes(secret.begin(), secret.end());
  bytes.push_back(purpose);
  std::seed_seq seed(bytes.begin(), bytes.end());
  return std::mt19937(seed);
}

}  // namespace

const Key& Key::of_user() {
  static const Key* const key = new Key(users_secret());  // Never destroyed: a step may end during exit.
  return *key;
}

Key::Key(const std::string& secret) : fingerprint_(std::to_string(generator_for(secret, 'f')())) {
  std::mt19937 generator = generator_for(secret, 's');
  const auto fraction = [&] { return static_cast<double>(generator()) * 0x1p-32; };
  for (double& each : within_stretch_) each = fraction();
  for (auto& row : weights_) {
    for (float& each : row) each = static_cast<float>(2 * fraction() - 1);
  }
  frequency_ = 1 + fraction();
}

int64_t Key::position(int64_t slot, int64_t count) const {
  if (count <= kSampleSize) return slot;
  const int64_t first = slot * count / kSampleSize, end = (slot + 1) * count / kSampleSize;
  return first + static_cast<int64_t>(within_stretch_.at(slot) * static_cast<double>(end - first));
}

std::vector<float> Key::sketch(std::span<const uint8_t> slots, std::span<const double> sample, int64_t count) const {
  std::array<double, trace::kSketchSize> sums{};
  for (size_t index = 0; index < slots.size(); ++index) {
    const auto& row = weights_[slots[index]];
    for (size_t column = 0; column < sums.size(); ++column) sums[column] += row[column] * sample[index];
  }
  return {sums.begin(), sums.begin() + std::min<int64_t>(count, sums.size())};
}

}  // namespace gradblame::runtime::ledger
