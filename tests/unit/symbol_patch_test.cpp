#include "runtime/core/symbol_patch.h"

#include <doctest/doctest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <string>

namespace {

using gradblame::runtime::apply_patches;
using gradblame::runtime::redirect;
using gradblame::runtime::remove_patches;

// The function of libstdc++ behind std::hash of a string.
constexpr std::string_view kHashBytes = "_ZSt11_Hash_bytes";
constexpr size_t kReplacedHash = 7;

template <class... Parameters>
size_t replaced_hash(Parameters...) {
  return kReplacedHash;
}

// Each call has a type of its own, and so an `original` that no other has set.
template <int call, class... Parameters>
std::pair<bool, bool> is_declared_and_redirected() {
  static size_t (*original)(Parameters...) = nullptr;
  apply_patches({redirect(kHashBytes, replaced_hash<Parameters...>, original)});
  const bool is_redirected = std::hash<std::string>{}("text") == kReplacedHash;
  remove_patches();
  return {original != nullptr, is_redirected};
}

bool forbid_mprotect() {
  std::array<sock_filter, 4> rules = {{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                       {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, SYS_mprotect},
                                       {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | EACCES},
                                       {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}}};
  const sock_fprog filter{rules.size(), rules.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

}  // namespace

TEST_CASE("a function is redirected only if it has the replacement's parameters") {
  CHECK(is_declared_and_redirected<0, const void*, size_t, size_t>() == std::pair{true, true});
  CHECK(is_declared_and_redirected<1, const void*, size_t>() == std::pair{false, false});
  CHECK(is_declared_and_redirected<2, const void*, int, size_t>() == std::pair{false, false});
  CHECK(std::hash<std::string>{}("text") != kReplacedHash);
}

TEST_CASE("a function whose slot cannot be written does not count as redirected") {
  const pid_t child = fork();
  if (child == 0) {
    const bool holds = forbid_mprotect() && !is_declared_and_redirected<3, const void*, size_t, size_t>().first;
    _exit(holds ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}
