#include "runtime/observers/thread_state.h"

#include <pthread.h>

#include "runtime/recorder.h"

namespace gradblame::runtime {

ThreadState& create_thread_state() {
  static const pthread_key_t key = [] {
    pthread_key_t created{};
    pthread_key_create(&created, [](void* state) {
      existing_thread_state = nullptr;
      delete static_cast<ThreadState*>(state);
    });
    return created;
  }();
  existing_thread_state = new ThreadState;
  pthread_setspecific(key, existing_thread_state);
  return *existing_thread_state;
}

ThreadState& this_thread(const Session& session) {
  ThreadState& thread = this_thread();
  if (thread.session != session.serial()) {
    thread.session = session.serial();
    thread.op_info = nullptr;
    thread.lane = 0;
    thread.functions.clear();
    thread.grad_off_at = thread.function_grad_off_at = 0;
    thread.suspended_grad_off.clear();
  }
  return thread;
}

void record_this_thread() { this_thread().recorded = true; }
bool is_this_thread_recorded() { return this_thread().recorded; }

}  // namespace gradblame::runtime
