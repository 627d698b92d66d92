// Whether the process that writes a trace still runs. Only the kernel that it runs on can say.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace gradblame::trace {

enum class Life : uint8_t { Running, Ended, Unknown };

// Names this process for all time: the boot, the namespace of process ids, its id and its start. Empty without /proc.
std::string own_identity();

// Unknown for a process of another machine or container.
Life life_of(std::string_view identity);

// When this process started, in nanoseconds of the wall clock, rounded down.
int64_t own_start_time();

}  // namespace gradblame::trace
