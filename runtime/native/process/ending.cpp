// Records how the program ends, and tells a user who started it directly where the trace is.
#include <c10/util/Exception.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "runtime/core/console.h"
#include "runtime/core/stacks.h"
#include "runtime/native/native.h"
#include "runtime/native/process/call_paths.h"
#include "runtime/recorder.h"

namespace gradblame::runtime::native {
namespace {

constexpr size_t kLongestMessage = 2000;
constexpr int kLockAttempts = 100;

struct LastCatch {
  Ordinal before = 0;
  PathId path = 0;
  std::string message;
};

std::atomic<const char*> parting_words{nullptr};
std::atomic<pid_t> recording_process{0};
std::terminate_handler earlier_terminate = nullptr;
void* (*real_begin_catch)(void*) = nullptr;
void (*real_exit)(int) = nullptr;
void (*real_c99_exit)(int) = nullptr;

// Safe in a signal handler.
void say_parting_words() {
  const char* words = recording_process == getpid() ? parting_words.exchange(nullptr) : nullptr;
  if (words != nullptr) say(words);
}

// A signal handler may end the program while its own thread holds the lock, and after vfork the trace is the parent's.
bool can_still_record() {
  for (int attempt = 0; recording_process == getpid() && attempt < kLockAttempts; ++attempt) {
    if (std::unique_lock(detail::session_mutex, std::try_to_lock)) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

void emit_failure(Session& session, const std::string& message, StackId stack) {
  session.emit(
      {.kind = Kind::Failure, .flags = flag::kUncaught, .stack = stack, .name = session.intern_error(message)});
}

// An exception that main catches, only to print it and return an error, ended the program as much as an uncaught one.
void finish(int status) {
  if (can_still_record()) {
    with_session([&](Session& session) {
      const auto& caught = session.table<LastCatch>();
      if (status != 0 && caught.before == session.writer().next_ordinal())
        emit_failure(session, caught.message, CallPaths::instance().stack_of(session, caught.path));
    });
    end_session(status);
  }
  say_parting_words();
}

template <void (*&original)(int)>
void exit_at_once(int status) {
  finish(status);
  original(status);
}

void on_terminate() {
  if (std::current_exception() && can_still_record()) {
    const std::string message = current_exception_text();
    with_session([&](Session& session) {
      record_op_as_failed(session);
      emit_failure(session, message, current_stack(session));
    });
    end_session();
  }
  earlier_terminate();
}

void on_crash(int signal) {
  say_parting_words();
  raise(signal);  // The default action is back in place.
}

void* begin_catch(void* thrown) {
  void* caught = real_begin_catch(thrown);
  close_functions_below(__builtin_frame_address(0));
  if (!recording() || recording_process == 0 || !std::current_exception()) return caught;
  std::string message = current_exception_text();
  with_session([&](Session& session) {
    if (session.has_file())
      session.table<LastCatch>() = {session.writer().next_ordinal(), CallPaths::instance().latest(),
                                    std::move(message)};
  });
  return caught;
}

}  // namespace

std::string current_exception_text() {
  try {
    std::rethrow_exception(std::current_exception());
  } catch (const c10::Error& error) {
    return error.msg().substr(0, kLongestMessage);  // what() would look up a backtrace.
  } catch (const std::exception& error) {
    return std::string(error.what()).substr(0, kLongestMessage);
  } catch (...) {
    return "an exception of an unknown type";
  }
}

void watch_for_crashes() { earlier_terminate = std::set_terminate(on_terminate); }

void watch_for_exit() {
  if (recording_process.exchange(getpid()) == 0) on_exit([](int status, void*) { finish(status); }, nullptr);
}

void say_at_end(const std::string& message) {
  parting_words = strdup(message.c_str());
  for (const int signal : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV}) {
    struct sigaction action {};
    if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = on_crash;
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    sigaction(signal, &action, nullptr);
  }
}

std::vector<SymbolPatch> ending_patches() {
  return {redirect("__cxa_begin_catch", begin_catch, real_begin_catch).only_from_program(),
          redirect("_exit", exit_at_once<real_exit>, real_exit).only_from_program(),
          redirect("_Exit", exit_at_once<real_c99_exit>, real_c99_exit).only_from_program()};
}

}  // namespace gradblame::runtime::native
