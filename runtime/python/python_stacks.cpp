#include "runtime/python/python_stacks.h"

#include <algorithm>
#include <array>

#include "runtime/core/packages.h"
#include "runtime/core/stacks.h"

namespace gradblame::runtime::python {
namespace {

destructor python_code_destructor = nullptr;

void destroy_code(PyObject* code) {
  with_session(
      [&](Session& session) { session.table<PythonStacks>().forget_code(reinterpret_cast<PyCodeObject*>(code)); });
  python_code_destructor(code);
}

void append_utf8(std::string& out, Py_UCS4 letter) {
  // Python keeps the undecodable bytes of a path as these surrogates.
  if (letter < 0x80 || (letter >= 0xDC80 && letter <= 0xDCFF)) {
    out.push_back(static_cast<char>(letter));
    return;
  }
  const int trailing = letter < 0x800 ? 1 : letter < 0x10000 ? 2 : 3;
  out.push_back(static_cast<char>((0xFF80U >> trailing) | (letter >> (6 * trailing))));
  for (int index = trailing - 1; index >= 0; --index)
    out.push_back(static_cast<char>(0x80 | ((letter >> (6 * index)) & 0x3F)));
}

// The part of `path` below the folder that property `key` names, if it lies there.
std::optional<std::string_view> below(const Session& session, const char* key, std::string_view path) {
  const auto& properties = session.settings().properties;
  const auto folder = properties.find(key);
  if (folder == properties.end() || !path.starts_with(folder->second)) return std::nullopt;
  return path.substr(folder->second.size());
}

bool is_generated(std::string_view path) {
  return path.starts_with("<frozen") || path.starts_with("<eval_with_key") ||
         path.find("/torchinductor_") != std::string_view::npos;
}

}  // namespace

std::string utf8_of(PyObject* text) {
  std::string out;
  for (Py_ssize_t index = 0; index < PyUnicode_GET_LENGTH(text); ++index)
    append_utf8(out, PyUnicode_READ_CHAR(text, index));
  return out;
}

std::string fingerprint_of(const PyCodeObject* code) {
  std::string content(line_table_of(code));
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(code->co_names); ++index)
    content.append(" ").append(utf8_of(PyTuple_GET_ITEM(code->co_names, index)));
  return std::to_string(code->co_firstlineno) + " " + std::to_string(std::hash<std::string>{}(content));
}

bool is_librarys_code(const Session& session, const PyCodeObject* code) {
  const std::string path = utf8_of(code->co_filename);
  const auto lies_below = [&](const char* key) { return below(session, key, path).has_value(); };
  return is_installed(path) && std::ranges::none_of(std::array{"torch_folder", "gradblame_folder"}, lies_below);
}

bool is_users_code(const Session& session, const PyCodeObject* code) {
  const std::string path = utf8_of(code->co_filename);
  const auto lies_below = [&](const char* key) { return below(session, key, path).has_value(); };
  return !is_installed(path) && !is_generated(path) && (!path.starts_with('<') || path.starts_with("<ipython")) &&
         std::ranges::none_of(std::array{"torch_folder", "gradblame_folder", "stdlib_folder"}, lies_below);
}

PythonStacks::KnownFrame& PythonStacks::known_frame(Session& session, const RawFrame& raw, bool ran_op) {
  KnownCode& code = codes_[raw.code];
  KnownFrame& known = code.frames[raw.offset];
  if (known.id != 0 && (known.is_quoted || !ran_op)) return known;
  const std::string path = utf8_of(raw.code->co_filename);
  const std::string function = utf8_of(function_name_of(raw.code));
  trace::Frame frame = code.positions.of(raw.code, raw.offset);
  frame.file = session.intern(path);
  frame.function = session.intern(function);
  StackTraits traits;
  bool is_left_out = false;
  if (const auto in_torch = below(session, "torch_folder", path)) {
    traits.switches_grad_mode = *in_torch == "autograd/grad_mode.py";
    traits.leaves_block = traits.switches_grad_mode && function.ends_with("__exit__");
    // Under set_default_device() every op is called from here, which would hide who did call it.
    is_left_out = *in_torch == "utils/_device.py";
    traits.replicates = *in_torch == "nn/parallel/replicate.py";
    traits.in_optimizer = in_torch->starts_with("optim/") && !in_torch->ends_with("swa_utils.py");
  } else if (!engine_folder_.empty() && path.starts_with(engine_folder_)) {
    traits.in_engine = true;
  } else if (session.settings().embed_source && !below(session, "gradblame_folder", path) && !is_generated(path)) {
    if (code.source == nullptr)
      code.source = &session.table<Sources>().version_for(session, path, fingerprint_of(raw.code));
    frame.file = code.source->id();
    if (ran_op) code.source->embed(session, frame, true);
  }
  if (!below(session, "torch_folder", path) && !below(session, "gradblame_folder", path))
    session.table<Packages>().note_file(session, path);
  PyObject* first = first_parameter_of(raw.code);
  return known = {session.table<Stacks>().intern(session, frame, traits), first != nullptr && utf8_of(first) == "self",
                  ran_op, is_left_out};
}

StackId PythonStacks::intern(Session& session, std::span<const RawFrame> frames, bool ran_op) {
  if (frames.size() > trace::kMaxStackDepth) frames = frames.last(trace::kMaxStackDepth);
  size_t shared = 0;
  if (ran_op && quoted_ < last_.size()) last_.resize(quoted_);
  while (shared < frames.size() && shared < last_.size() && last_[shared].frame == frames[shared]) ++shared;
  last_.resize(shared);
  quoted_ = ran_op ? frames.size() : std::min(quoted_, shared);
  const auto innermost = [&] { return last_.empty() ? 0 : last_.back().stack; };
  for (const RawFrame& frame : frames.subspan(shared)) {
    if (!push_as_forecast(frame, innermost())) push(session, frame, innermost(), ran_op);
  }
  return innermost();
}

// `train(model)` also has a module for its first argument, but runs inside it only if the module's own code calls it.
bool PythonStacks::is_inside(const RawFrame& frame, bool is_method) const {
  return is_method || (!last_.empty() && last_.back().is_inside && last_.back().frame.first == frame.first);
}

bool PythonStacks::push_as_forecast(const RawFrame& frame, StackId caller) {
  const StackId stack = forecasts_[latest_].next;
  const Forecast& forecast = forecasts_[stack];
  if (forecast.frame.code != frame.code || forecast.frame.offset != frame.offset || forecast.caller != caller ||
      forecast.codes_forgotten != codes_forgotten_ || forecast.is_inside != is_inside(frame, forecast.is_method))
    return false;
  const bool is_same_module = forecast.module != 0 ? forecast.frame.first == frame.first && is_alive_[forecast.module]
                                                   : !forecast.is_inside || modules_.count(frame.first) == 0;
  if (!is_same_module) return false;
  last_.push_back({frame, latest_ = stack, forecast.is_inside});
  return true;
}

void PythonStacks::push(Session& session, const RawFrame& frame, StackId caller, bool ran_op) {
  const KnownFrame known = known_frame(session, frame, ran_op);
  const bool is_in_object = is_inside(frame, known.is_method);
  if (known.is_left_out) return last_.push_back({frame, caller, is_in_object});
  const auto found = is_in_object ? modules_.find(frame.first) : modules_.end();
  const trace::ModuleId module = found != modules_.end() ? found->second : 0;
  const StackId stack = session.table<Stacks>().extend(session, caller, known.id, module);
  last_.push_back({frame, stack, is_in_object});
  if (stack >= forecasts_.size()) forecasts_.resize(stack + 1);
  // One whose line is not quoted yet must come this way again.
  if (known.is_quoted)
    forecasts_[stack] = {frame,           caller,      forecasts_[stack].next, module, codes_forgotten_,
                         known.is_method, is_in_object};
  forecasts_[std::exchange(latest_, stack)].next = stack;
}

std::span<RawFrame> PythonStacks::walk() {
  RawFrame* outermost = walked_.data() + walked_.size();
  for_each_frame([&](const RawFrame& frame) {
    if (outermost != walked_.data()) *--outermost = frame;
  });
  return {outermost, walked_.data() + walked_.size()};
}

StackId PythonStacks::current(Session& session) { return intern(session, walk()); }

StackId PythonStacks::in_region(Session& session, size_t replaced, std::span<const RawFrame> frames) {
  const std::span<RawFrame> own = walk();
  std::vector<RawFrame> all(own.begin(), own.end() - static_cast<ptrdiff_t>(std::min(replaced, own.size())));
  all.insert(all.end(), frames.begin(), frames.end());
  return intern(session, all);
}

StackId PythonStacks::at_branch(Session& session, PyCodeObject* code, int offset) {
  const std::span<RawFrame> frames = walk();
  if (frames.empty() || frames.back().code != code) return 0;
  frames.back().offset = offset;  // Python has moved on to the jump's target already.
  const StackId stack = intern(session, frames, false);
  KnownCode& known = codes_[code];
  if (!std::exchange(known.frames[offset].is_outlined, true) && known.source != nullptr)
    known.source->embed(session, known.positions.of(code, offset), false);
  return stack;
}

void PythonStacks::note_collective(const Session& session, StackId stack) {
  if (!collective_stacks_.insert(stack).second) return;
  for (const RawFrame& frame : walk()) {
    KnownCode& known = codes_[frame.code];
    if (known.leads_to_collective || !is_librarys_code(session, frame.code)) continue;
    known.leads_to_collective = has_new_ways_ = true;
  }
}

bool PythonStacks::leads_to_collective(const PyCodeObject* code) const {
  const auto known = codes_.find(code);
  return known != codes_.end() && known->second.leads_to_collective;
}

StackId PythonStacks::outside_of(Session& session, const PyObject* object) {
  const std::span<RawFrame> frames = walk();
  return intern(session, {frames.begin(), std::ranges::find(frames, object, &RawFrame::first)});
}

trace::ModuleId PythonStacks::add_module(const PyObject* module) {
  last_.clear();
  forget_module(module);
  is_alive_.push_back(true);
  return modules_[module] = static_cast<trace::ModuleId>(is_alive_.size() - 1);
}

void PythonStacks::forget_module(const PyObject* module) {
  const auto known = modules_.find(module);
  if (known == modules_.end()) return;
  is_alive_[known->second] = false;
  modules_.erase(known);
  last_.clear();
}

void PythonStacks::forget_code(const PyCodeObject* code) {
  if (codes_.erase(code) == 0) return;
  ++codes_forgotten_;
  last_.clear();
}

void install_python_stacks() {
  stack_walker = [](Session& session) { return session.table<PythonStacks>().current(session); };
  after_collective = [](Session& session, StackId stack) {
    session.table<PythonStacks>().note_collective(session, stack);
  };
  if (python_code_destructor == nullptr) python_code_destructor = std::exchange(PyCode_Type.tp_dealloc, destroy_code);
}

void uninstall_python_stacks() {
  // If another tool has since wrapped the destructor, it still calls this one.
  if (PyCode_Type.tp_dealloc == destroy_code) PyCode_Type.tp_dealloc = std::exchange(python_code_destructor, nullptr);
}

}  // namespace gradblame::runtime::python
