// The diagnoses speak of torch's Python interface. This says the same of LibTorch's.
#include <algorithm>
#include <array>

#include "analyzer/native/adapt.h"
#include "analyzer/wording.h"

namespace gradblame {
namespace {

struct Phrase {
  std::string_view python, libtorch;
};

// Earlier entries win.
constexpr auto kPhrases = std::to_array<Phrase>({
    {"with torch.no_grad(): old.copy_(new)", "{ torch::NoGradGuard guard; old.copy_(values); }"},
    {"`with torch.no_grad():`", "a `torch::NoGradGuard`"},
    {"F.gumbel_softmax or rsample()", "torch::nn::functional::gumbel_softmax"},
    {", or gather with torch.distributed.nn.functional.all_gather", ""},
    {"use its counterpart in torch.distributed.nn.functional, which has a derivative",
     "run it inside a torch::autograd::Function that gives its derivative"},
    {"torch.autograd.detect_anomaly()", "torch::autograd::DetectAnomalyGuard"},
    {"an autograd.Function", "a torch::autograd::Function"},
    {".backward returns None", "::backward returns an undefined tensor"},
    {".apply", "::apply"},
    {"torch.cat", "torch::cat"},
    {"torch.stack", "torch::stack"},
    {"torch.where", "torch::where"},
    {"torch.tensor", "torch::tensor"},
    {".data()", ".data()"},
    {".data", ".data()"},
    {"=True", " = true"},
    {"=False", " = false"},
    {"(False)", "(false)"},
    {"(True)", "(true)"},
    {"is None", "is undefined"},
    {"the model is wrapped", "the reducer is built"},
    {"wrap each network that has its own loss in a DDP of its own",
     "give each network that has its own loss a reducer of its own"},
    {"wrap the model in a new DDP", "build a new reducer"},
    {"call the DDP wrapper for the forward, outside no_sync() for the last micro-batch",
     "call prepare_for_backward on the reducer before the last backward of each step"},
    {"run a forward through the wrapper", "call prepare_for_backward"},
    {"once for each forward", "once for each prepare_for_backward"},
    {"its next forward fails", "its next use fails"},
    {"give DDP static_graph=True", "call set_static_graph() on the reducer"},
    {"drop static_graph=True", "drop set_static_graph()"},
    {"the wrapper", "the reducer"},
    {"The wrapper", "The reducer"},
    {"DDP", "the reducer"},
});

// These need Python's wrapper or its checkpoints.
constexpr std::array kOnlyInPython = {"ddp.join()", "use_reentrant"};

// A C++ module has no requires_grad_. Only its parameters have.
void freeze_one_by_one(std::string& text) {
  const size_t start = text.find("freeze them with "), call = text.find("requires_grad_(", start);
  if (call != std::string::npos) text.replace(start, call - start, "freeze each of them with ");
}

void reword(std::string& text) {
  freeze_one_by_one(text);
  std::string reworded;
  for (std::string_view rest = text; !rest.empty();) {
    const auto* phrase = std::find_if(kPhrases.begin(), kPhrases.end(),
                                      [&](const Phrase& each) { return rest.starts_with(each.python); });
    const bool is_whole =
        phrase != kPhrases.end() && (rest.size() == phrase->python.size() ||
                                     (rest[phrase->python.size()] != '_' &&
                                      std::isalnum(static_cast<unsigned char>(rest[phrase->python.size()])) == 0));
    if (!is_whole) {
      reworded += rest.front();
      rest.remove_prefix(1);
      continue;
    }
    const bool starts_sentence = phrase->python == "DDP" && (reworded.empty() || reworded.ends_with(". "));
    reworded += starts_sentence ? "The reducer" : phrase->libtorch;
    rest.remove_prefix(phrase->python.size());
  }
  text = std::move(reworded);
}

}  // namespace

void reword_for_libtorch(Finding& finding) {
  std::erase_if(finding.fixes, [](const std::string& fix) {
    return std::any_of(kOnlyInPython.begin(), kOnlyInPython.end(),
                       [&](const char* part) { return contains(fix, part); });
  });
  // The message starts with the parameters' names, which are the user's own.
  const size_t names_end = std::min(finding.message.find(' '), finding.message.size());
  std::string predicate = finding.message.substr(names_end);
  reword(predicate);
  finding.message.replace(names_end, std::string::npos, predicate);
  reword(finding.context);
  reword(finding.cause.label);
  for (Evidence& evidence : finding.story) reword(evidence.label);
  for (std::string& remark : finding.remarks) reword(remark);
  for (std::string& fix : finding.fixes) reword(fix);
}

}  // namespace gradblame
