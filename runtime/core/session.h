// One recording, from start() to stop(), and the lock that guards it. Knows nothing of torch.
#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "trace/writer.h"

namespace gradblame::runtime {

using trace::Event;
using trace::Kind;
using trace::Operand;
using trace::Ordinal;
using trace::StackId;
namespace flag = trace::flag;

// LikelyOps is all ops on the host, and on a device those that runtime/values/coverage.h picks.
enum class ValueChecks : uint8_t { Off, Gradients, LikelyOps, Ops };

struct Settings {
  std::string folder;
  bool embed_source = true;
  bool counts_updates = false;  // For --steps, in a program that has no optimizer.
  uint64_t light_after = 0;     // With --light: how many backwards are recorded in full at first.
  ValueChecks values = ValueChecks::LikelyOps;
  trace::WriterOptions writer{};
  std::map<std::string, std::string> properties{};
  std::string (*before_opening)() = nullptr;  // If set, it is asked for the folder when the file is first needed.

  // Reads the GRADBLAME_* switches and the launcher's rank variables, and nothing else.
  static Settings from_environment(std::string folder);
};

class Session {
 public:
  explicit Session(Settings settings);

  const Settings& settings() const { return settings_; }
  uint64_t serial() const { return serial_; }

  // The file is created on first use, so launchers and loader workers leave none.
  trace::Writer& writer() { return writer_ ? *writer_ : open_writer(); }
  bool has_file() const { return writer_.has_value(); }

  trace::StringId intern(std::string_view text);
  // An exception's message may quote the program's source or data, so it is kept only together with source.
  trace::StringId intern_error(std::string_view message, std::string_view type = {});
  Ordinal emit(const Event& event) { return writer().append(event); }

  // The distance from the next event back to `earlier`, or 0 if that is unknown.
  uint64_t back_to(Ordinal earlier) { return earlier == 0 ? 0 : writer().next_ordinal() - earlier; }

  // The session's one instance of a table. Tables end with the session, so the next one starts clean.
  template <class Table>
  Table& table() {
    static const size_t slot = next_slot();
    if (slot >= tables_.size()) tables_.resize(slot + 1);
    if (!tables_[slot]) tables_[slot] = std::make_shared<Table>();
    return *static_cast<Table*>(tables_[slot].get());
  }

 private:
  static size_t next_slot();
  trace::Writer& open_writer();

  Settings settings_;
  uint64_t serial_;
  std::optional<trace::Writer> writer_;
  std::unordered_map<std::string, trace::StringId> strings_;
  std::vector<std::shared_ptr<void>> tables_;
};

namespace detail {
inline std::atomic<Session*> current_session{nullptr};
inline std::mutex session_mutex;
void abandon_session(const char* reason) noexcept;
}  // namespace detail

inline bool recording() { return detail::current_session.load(std::memory_order_relaxed) != nullptr; }

// Runs `work` under the lock. It must not call torch or Python. A failure ends recording and spares the program.
template <class Work>
void with_session(Work&& work) noexcept {
  if (!recording()) return;
  const std::lock_guard lock(detail::session_mutex);
  Session* session = detail::current_session.load(std::memory_order_relaxed);
  if (session == nullptr) return;
  try {
    work(*session);
  } catch (const std::exception& error) {
    detail::abandon_session(error.what());
  }
}

void begin_session(Settings settings);
void end_session(int exit_status = 0);

// The same, in a process that is about to exit. The trace also gets the status that it then does exit with.
void end_session_for_exit(int exit_status);

// A forked child starts with no session, as most are loader workers. This says that its parent had one.
bool lost_session_in_fork();

}  // namespace gradblame::runtime
