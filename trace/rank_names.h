// How a program asks for its rank. Embedded source keeps these, so that the analyzer can tell what depends on it.
#pragma once

#include <array>
#include <string_view>

namespace gradblame::trace {

// Of the environment.
inline constexpr auto kRankVariables =
    std::to_array<std::string_view>({"RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "SLURM_PROCID", "SLURM_LOCALID",
                                     "OMPI_COMM_WORLD_RANK", "PMI_RANK"});

// Functions, attributes and decorators of torch, Lightning, accelerate, transformers and MPI.
inline constexpr auto kRankAccessors = std::to_array<std::string_view>(
    {"get_rank", "getRank", "Get_rank", "get_local_rank", "get_node_local_rank", "rank", "local_rank", "global_rank",
     "node_rank", "is_global_zero", "rank_zero_only", "process_index", "local_process_index", "is_main_process",
     "is_local_main_process", "on_main_process", "on_local_main_process", "is_world_process_zero",
     "is_local_process_zero"});

}  // namespace gradblame::trace
