#include "scenarios.h"

int main(int argc, char** argv) {
  Scenarios all = module_scenarios();
  all.merge(member_scenarios());
  all.merge(training_scenarios());
  all.merge(distributed_scenarios());
  all.merge(two_run_scenarios());
  if (argc < 2) return 0;
  torch::manual_seed(0);
  return all.at(argv[1])(is_fixed(argc, argv));
}
