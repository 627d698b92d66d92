// What torch's operators and autograd Functions do. A name may come with its namespace or without.
#pragma once

#include <cstdint>
#include <string_view>

namespace gradblame::ops {

enum Property : uint8_t {
  // How a value leaves autograd.
  Detaches,
  DetachesInPlace,
  GivesData,          // `x.data`
  SetsData,           // `x.data = y`, where the program itself says so
  ChecksShallowCopy,  // All that `x.data = y` dispatches.
  SharesMemory,       // With a tensor that autograd does not link to it.
  ReturnsGradients,   // What autograd.grad returned without a graph.
  LeavesTorch,        // It gives Python a number or an array.
  GivesNumber,
  GivesArray,  // numpy() and tolist() dispatch nothing of their own, but end in it.
  TestsTruth,
  WrapsNumbers,       // As torch.tensor(numbers) does.
  TakesShapeOfFirst,  // Of its first operand only the shape, type or device matter.
  TakesShapeOfOthers,
  PicksTop,
  PicksExtreme,
  Samples,
  Rounds,
  Compares,

  // Arithmetic.
  Adds,  // Or subtracts.
  Subtracts,
  Scales,   // Multiplies, divides or negates.
  Product,  // Of two operands, element by element.
  Quotient,
  Multiplies,  // In any way.
  MultipliesMatrices,
  AppliesWeights,  // To its first operand.
  Embeds,
  TakesFactor,  // A learned scale or temperature is usually given to one of these.
  SumsUp,       // A sum or a mean.
  Statistic,
  Norm,
  Bounds,  // From below or above.
  Loss,
  IgnoresTargets,  // Those of one index count for nothing.
  Logarithm,
  NaturalLogarithm,
  SquareRoot,
  Softmax,
  SavesResult,         // For its derivative.
  HasSlopeOfItsInput,  // Of the ops that a device may leave unread.
  StateIsPair,         // Of a recurrent layer.
  StateIsTensor,
  ReturnsOnlyState,

  // Making, moving and overwriting values.
  OnlyAllocates,
  MakesConstant,
  Draws,  // Random numbers.
  Fills,  // With a number that it is given.
  OnlyReshapes,
  OnlyMovesValues,  // As on the way into a collective: packed, scaled or cast.
  MapsEachOperand,  // Each result is made of the one input in its place.
  Stacks,
  Clones,
  Converts,  // To another type or device.
  ViewsAs,   // Autograd does so to an input that a Function returns as it is.
  CopiesInto,
  AssignsInto,
  Refills,
  Zeroes,
  RenormsEmbedding,
  HasOutOfPlaceForm,  // Under the same name, less its underscore.
  Unscales,           // For a GradScaler.
  UpdatesScale,
  ChoosesKernel,  // Among several, of which only the plain one has a second derivative.
  ReplaysGraph,   // A CUDA graph.

  // Collectives.
  AllReduces,
  AllGathers,
  ReduceScatters,
  AllToAll,
  Broadcasts,
  Gathers,         // To one rank or to all.
  SizesMayDiffer,  // Its members may rightly pass different amounts.
  Sends,
  Receives,
  FromAnySource,
  AwaitsCollective,

  // Autograd Functions.
  PassesGradientThrough,  // It computes nothing.
  DdpSink,
  ReentrantCheckpoint,
  CompiledRegion,
  MakesDTensor,

  kPropertyCount
};

bool has(std::string_view op, Property property);

inline constexpr std::string_view kSetData = ".data =";  // The graph's name for a node that SetsData.

bool ignores_values(std::string_view op, bool of_first_operand);
std::string_view tracked_twin_of(std::string_view op);  // As code; empty unless one does the same with a derivative.
bool is_in_place(std::string_view op);
std::string_view out_of_place(std::string_view op);  // "add_" gives "add".
bool is_torch_collective(std::string_view full_name);
bool is_nccl_call(std::string_view full_name);            // The program made it without torch.
std::string_view collective_name(std::string_view op);    // As torch.distributed has it.
bool keeps_running_statistics(std::string_view grad_fn);  // By the name of a node of autograd's graph.

}  // namespace gradblame::ops
