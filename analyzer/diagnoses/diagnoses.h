// One function, in one file, for each kind of finding. analyze.cpp runs them in order.
#pragma once

#include "analyzer/diagnoses/findings.h"

namespace gradblame {

void diagnose_nothing_to_train(const Job& job, Findings& findings);
void diagnose_fsdp_state(const Job& job, Findings& findings);
void diagnose_inplace_modification(const Job& job, Findings& findings);
void diagnose_graph_freed(const Job& job, Findings& findings);
void diagnose_marked_ready_twice(const Job& job, Findings& findings);
void diagnose_loss_without_grad(const Job& job, Findings& findings);
void diagnose_unused_by_reducer(const Job& job, Findings& findings);
void diagnose_rank_divergence(const Job& job, Findings& findings);
void diagnose_rank_lost(const Job& job, Findings& findings);
void diagnose_unsynced_gradients(const Job& job, Findings& findings);
void diagnose_never_stepped(const Job& job, Findings& findings);
void diagnose_optimizer_mismatch(const Job& job, Findings& findings);
void diagnose_unused_by_optimizer(const Job& job, Findings& findings);
void diagnose_idle_parameters(const Job& job, Findings& findings);

}  // namespace gradblame
