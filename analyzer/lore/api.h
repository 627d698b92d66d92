// The names by which a program's source, or its modules' classes, refer to torch, the frameworks and the language.
#pragma once

#include <initializer_list>
#include <string_view>

namespace gradblame::api {

using Name = std::string_view;
using Names = std::initializer_list<Name>;  // GCC 12 does not let these be constexpr.

// Tensors.
inline constexpr Name kTorch = "torch", kNn = "nn";
inline constexpr Name kGrad = "grad", kData = "data", kDetach = "detach", kItem = "item", kNumpy = "numpy";
inline constexpr Name kSoftmax = "softmax", kInplace = "inplace", kDtype = "dtype", kRequiresGrad = "requires_grad";
inline const Names kDetaching = {"detach", "detach_"};
inline const Names kWithoutHistory = {"detach", "item", "numpy", "tolist"};
inline const Names kGivingNumber = {"item", "float"};
inline const Names kMetadata = {"shape", "size", "dim", "ndim", "dtype", "device"};
inline const Names kMakingTensor = {"tensor",      "as_tensor",    "new_tensor", "scalar_tensor", "Tensor",
                                    "FloatTensor", "DoubleTensor", "HalfTensor", "LongTensor"};
inline const Names kUninitialized = {"empty", "empty_like", "Tensor", "FloatTensor"};
inline const Names kCastingToHalf = {"half", "bfloat16"};
inline const Names kHalfTypes = {"float16", "bfloat16", "half", "kHalf", "kFloat16", "kBFloat16"};
inline const Names kRepeatable = {"sum",  "mean",   "norm", "std",   "var",           "max",       "min", "abs",
                                  "sqrt", "square", "pow",  "float", "count_nonzero", "unsqueeze", "view"};

// Autograd.
inline constexpr Name kBackward = "backward", kApply = "apply", kSample = "sample";
inline constexpr Name kInferenceMode = "inference_mode", kSetGradEnabled = "set_grad_enabled";
inline const Names kAnyBackward = {"backward", "manual_backward"};
inline const Names kGradModes = {"no_grad", "inference_mode", "set_grad_enabled"};
inline const Names kSettingGradMode = {"set_grad_enabled", "_set_grad_enabled", "set_enabled", "__enter__"};
inline const Names kCheckpointing = {"checkpoint", "checkpoint_sequential"};

// Modules.
inline constexpr Name kParameter = "Parameter", kSequential = "Sequential", kWeight = "weight", kTraining = "training";
inline constexpr Name kAssign = "assign";  // Of load_state_dict.
inline const Names kNumberedContainers = {"Sequential", "ModuleList", "ParameterList"};
inline const Names kMakingLeaf = {"Parameter", "requires_grad_"};
inline const Names kRegistering = {"register_parameter", "register_module", "replace_module"};

// Wrappers.
inline constexpr Name kWrapped = "module";  // A program's own modules use this name too.
inline const Names kWrappedOnly = {"_fsdp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module", "_forward_module",
                                   "_original_module"};
inline const Names kWrappers = {"DataParallel",        "DistributedDataParallel", "FullyShardedDataParallel",
                                "ShardedDataParallel", "DeepSpeedEngine",         "DeepSpeedHybridEngine",
                                "PipelineEngine",      "InferenceEngine"};
inline const Names kWrappersOfPolicies = {"FullyShardedDataParallel", "CheckpointWrapper"};
inline constexpr Name kFindUnused = "find_unused_parameters", kRequireSync = "require_backward_grad_sync";

// The states of FSDP's units, of which the first two are parts.
inline constexpr Name kStateForward = "FORWARD", kStateBackward = "BACKWARD", kStateIdle = "IDLE",
                      kStateGathered = "UNSHARDED";

// Optimizers.
inline constexpr Name kStep = "step", kZeroGrad = "zero_grad", kRate = "lr";

// Collectives.
inline constexpr Name kInitProcessGroup = "init_process_group", kRank = "rank", kWait = "wait", kAsyncOp = "async_op";
inline constexpr Name kCoalescing = "_coalescing_manager";
inline const Names kAsynchronous = {"isend", "irecv", "batch_isend_irecv"};

// The models of transformers.
inline constexpr Name kPooler = "pooler", kLayerDrop = "layerdrop", kLayerIsDropped = "skip_the_layer";

// The language and its library.
inline constexpr Name kSelf = "self", kMath = "math", kEnviron = "environ";
inline constexpr Name kRange = "range", kEnumerate = "enumerate", kLen = "len", kSorted = "sorted", kAppend = "append";
inline constexpr Name kSuppress = "suppress", kSystemExit = "SystemExit", kKeyboardInterrupt = "KeyboardInterrupt";
inline const Names kExiting = {"exit", "_exit", "quit"};
inline const Names kSettings = {"environ", "getenv", "argv"};
inline const Names kCounting = {"range", "trange", "count"};
inline const Names kExtremes = {"max", "min"};
inline const Names kConverting = {"float", "int", "str", "len", "format"};
inline const Names kDictionaryViews = {"items", "values", "keys"};
inline const Names kAddingEntries = {"update", "setdefault"};
inline const Names kGrowingList = {"append", "extend", "insert"};
inline const Names kCollecting = {"append",    "appendleft", "extend",  "extendleft",  "insert",
                                  "add",       "setdefault", "put",     "put_nowait",  "push",
                                  "push_back", "push_front", "emplace", "emplace_back"};
inline const Names kLookingUp = {"get", "setdefault", "pop", "popleft", "at"};
inline const Names kNumberingValues = {"items", "enumerate"};  // They give pairs, of which the value is the second.
inline const Names kOnlyLooking = {"print", "repr", "bool", "id", "type", "isinstance", "hasattr"};
inline constexpr Name kClear = "clear", kMostEntries = "maxlen";
inline const Names kEmptying = {"clear", "pop", "popleft", "popitem", "pop_back", "pop_front", "erase"};

// Of an optimizer's groups. They only choose a kernel, or keep a count or an earlier rate.
inline const Names kUncomparedSettings = {"initial_lr", "step", "foreach", "fused", "capturable", "differentiable"};

}  // namespace gradblame::api
