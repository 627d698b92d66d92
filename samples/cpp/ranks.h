// Starts several ranks on this machine, and builds a c10d::Reducer on any version of LibTorch.
#pragma once

#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <torch/version.h>
#include <unistd.h>

#include <csignal>
#include <numeric>
#include <set>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torch/csrc/distributed/c10d/logger.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "store_backend.h"

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

inline Group join_group(const c10d::TCPStoreOptions& options, int rank, int size) {
  const auto store = c10::make_intrusive<c10d::TCPStore>("127.0.0.1", options);
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, size);
  group->setBackend(at::kCPU, c10d::ProcessGroup::CUSTOM, c10::make_intrusive<StoreBackend>(store, rank, size));
  group->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
  return group;
}

// Forks the ranks and serves their store. As torchrun does, it ends them all when one fails.
inline int run_ranks(int size, const std::function<void(const Group&)>& train) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t length = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  TORCH_CHECK(bind(listener, generic, length) == 0 && listen(listener, size) == 0 &&
                  getsockname(listener, generic, &length) == 0,
              "cannot listen on the loopback interface");
  c10d::TCPStoreOptions options;
  options.port = ntohs(address.sin_port);
  options.waitWorkers = false;
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 16
  options.useLibUV = false;  // Older versions of that server cannot take a socket that is already open.
#endif

  std::set<pid_t> running;
  for (int rank = 0; rank < size; ++rank) {
    const pid_t child = fork();
    TORCH_CHECK(child >= 0, "cannot start a rank");
    running.insert(child);
    if (child != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    close(listener);
    train(join_group(options, rank, size));
    std::fflush(stdout);
    _exit(0);
  }
  options.isServer = true;
  options.masterListenFd = listener;
  const c10d::TCPStore server("127.0.0.1", options);
  bool failed = false;
  for (int status = 0; !running.empty() && running.erase(wait(&status)) > 0;) {
    if (status != 0 && !std::exchange(failed, true)) sleep(1);  // The others may be about to end by themselves.
    for (const pid_t other : running) {
      if (failed) kill(other, SIGTERM);
    }
  }
  return failed ? 1 : 0;
}

// One bucket for all parameters. The constructor changes between versions, so this takes the form that exists.
template <class Reducer = c10d::Reducer>
std::shared_ptr<Reducer> make_reducer(const std::vector<at::Tensor>& parameters, const Group& group, bool find_unused) {
  std::vector<std::vector<size_t>> buckets{std::vector<size_t>(parameters.size())};
  std::iota(buckets[0].begin(), buckets[0].end(), 0);
  constexpr int64_t kBytes = c10d::kDefaultBucketBytesCap;
  const auto form = [](auto... arguments) {
    if constexpr (std::is_constructible_v<Reducer, decltype(arguments)...>) {
      return std::make_unique<Reducer>(arguments...);
    } else {
      return std::unique_ptr<Reducer>();
    }
  };
  const auto ending = [&](auto... start) {
    const auto with = [&](auto... end) {
      return form(start..., group, std::vector<bool>(), kBytes, find_unused, false,
                  std::unordered_map<size_t, std::string>(), kBytes, end...);
    };
    auto reducer = with();
    if (!reducer) reducer = with(false);
    if (!reducer) reducer = with(false, false);
    return reducer ? std::move(reducer) : with(false, false, std::vector<int64_t>());
  };
  auto reducer = ending(parameters, buckets);
  if (!reducer) reducer = ending(parameters, buckets, std::vector<size_t>{kBytes});
  TORCH_CHECK(reducer, "this LibTorch's c10d::Reducer has a constructor that the sample does not know");
  // A reducer crashes without a logger once the unused parameters change. The logger owns it.
  const std::shared_ptr<Reducer> owned = std::move(reducer);
  const auto logger = std::make_shared<c10d::Logger>(owned);
  owned->set_logger(logger);
  return {logger, owned.get()};
}
