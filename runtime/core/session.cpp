#include "runtime/core/session.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <ctime>

#include "runtime/core/console.h"
#include "trace/life.h"
#include "trace/torch_errors.h"

namespace gradblame::runtime {
namespace {

constexpr std::array kLauncherVariables = {"RANK",         "WORLD_SIZE",          "MASTER_ADDR",
                                           "MASTER_PORT",  "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT",
                                           "SLURM_JOB_ID", "SLURM_STEP_ID",       "SLURM_RESTART_COUNT"};

bool forked_from_session = false;
pid_t exiting_process = 0;

bool switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

ValueChecks value_checks(const char* given) {
  const std::string word = given != nullptr ? given : "";
  if (word == "off") return ValueChecks::Off;
  if (word == "gradients") return ValueChecks::Gradients;
  if (word == "ops") return ValueChecks::Ops;
  if (!word.empty()) say("gradblame: GRADBLAME_VALUES is off, gradients or ops, not '" + word + "'. It is ignored.\n");
  return ValueChecks::LikelyOps;
}

// The child drops the session without a word: the file is still its parent's.
void install_fork_handlers() {
  pthread_atfork([] { detail::session_mutex.lock(); }, [] { detail::session_mutex.unlock(); },
                 [] {
                   if (detail::current_session.exchange(nullptr) != nullptr) forked_from_session = true;
                   detail::session_mutex.unlock();
                 });
}

void add_exit_status(int status, void* session) {
  if (status == 0 || exiting_process != getpid()) return;
  try {
    static_cast<Session*>(session)->emit({.kind = Kind::Exit, .value = static_cast<uint8_t>(status)});
  } catch (const std::exception&) {
    // The trace is whole but for this.
  }
}

Session* close_session(int exit_status) {
  Session* closed = nullptr;
  with_session([&](Session& session) {
    if (session.has_file()) session.emit({.kind = Kind::Exit, .value = static_cast<uint8_t>(exit_status)});
    closed = detail::current_session.exchange(nullptr);
  });
  return closed;
}

}  // namespace

Settings Settings::from_environment(std::string folder) {
  Settings settings{.folder = std::move(folder), .embed_source = !switched_on("GRADBLAME_NO_SOURCE")};
  settings.counts_updates = std::getenv("GRADBLAME_STEPS") != nullptr;
  settings.values = value_checks(std::getenv("GRADBLAME_VALUES"));
  constexpr uint64_t kFirstFullBackwards = 32;  // Enough to see graphs pile up.
  if (switched_on("GRADBLAME_LIGHT")) settings.light_after = kFirstFullBackwards;
  if (const char* count = std::getenv("GRADBLAME_LIGHT_AFTER"))
    settings.light_after = std::strtoull(count, nullptr, 10);
  if (const char* commit = std::getenv("GRADBLAME_COMMIT")) settings.properties["commit"] = commit;
  settings.properties["started_at"] = std::to_string(std::time(nullptr));
  settings.writer.use_mapping = !switched_on("GRADBLAME_NO_MMAP");
  if (const char* size = std::getenv("GRADBLAME_MAX_SIZE")) settings.writer.max_size = std::strtoull(size, nullptr, 10);
  for (const char* variable : kLauncherVariables) {
    if (const char* value = std::getenv(variable)) settings.properties[variable] = value;
  }
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  settings.properties["host"] = host.data();
  settings.properties["pid"] = std::to_string(getpid());
  return settings;
}

Session::Session(Settings settings) : settings_(std::move(settings)) {
  static uint64_t sessions = 0;
  serial_ = ++sessions;
}

size_t Session::next_slot() {
  static size_t slots = 0;
  return slots++;
}

trace::Writer& Session::open_writer() {
  if (settings_.before_opening != nullptr) settings_.folder = settings_.before_opening();
  writer_.emplace(settings_.folder, settings_.writer);
  writer_->set_property("process", trace::own_identity());
  for (const auto& [key, value] : settings_.properties) writer_->set_property(key, value);
  return *writer_;
}

trace::StringId Session::intern(std::string_view text) {
  if (text.empty()) return 0;
  auto [entry, is_new] = strings_.try_emplace(std::string(text));
  if (is_new) entry->second = writer().define(text);
  return entry->second;
}

trace::StringId Session::intern_error(std::string_view message, std::string_view type) {
  const std::string kept = settings_.embed_source ? std::string(message) : trace::known_phrases_in(message);
  return intern(std::string(type) + (type.empty() || kept.empty() ? "" : ": ") + kept);
}

void detail::abandon_session(const char* reason) noexcept {
  const std::unique_ptr<Session> session(current_session.exchange(nullptr));
  if (session->has_file()) session->writer().note_stop(reason);
  say(std::string("gradblame: recording stopped: ") + reason + ". The program goes on.\n");
}

void begin_session(Settings settings) {
  static std::once_flag once;
  std::call_once(once, install_fork_handlers);
  end_session();
  const std::lock_guard lock(detail::session_mutex);
  if (!std::exchange(forked_from_session, false)) console_at_start = present_console();
  detail::current_session = new Session(std::move(settings));
}

void end_session(int exit_status) { delete close_session(exit_status); }

void end_session_for_exit(int exit_status) {
  Session* session = close_session(exit_status);
  exiting_process = getpid();
  if (session != nullptr && session->has_file()) on_exit(add_exit_status, session);
}

bool lost_session_in_fork() { return forked_from_session; }

}  // namespace gradblame::runtime
