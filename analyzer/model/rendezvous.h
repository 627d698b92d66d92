// Decides which processes trained together, from where and when they met.
#pragma once

#include <vector>

#include "analyzer/model/job.h"

namespace gradblame {

// Joins parts of jobs where the evidence shows that they belong together. Oldest first.
std::vector<Job> join_parts(std::vector<Job> parts);

// Whether `other` could have been at the same rendezvous as `part`, or at one that must be told apart from it.
bool bears_on(const Job& other, const Job& part);

// Whether `other`, which was not joined to `job`, has ranks that it lacks and might yet be the same job.
bool may_complete(const Job& other, const Job& job);

// As in "node0:29500"; empty if the trace does not say.
std::string meeting_place(const Job& job);

bool knows_when_it_met(const Job& job);

}  // namespace gradblame
