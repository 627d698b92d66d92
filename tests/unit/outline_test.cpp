#include "analyzer/syntax/outline.h"

#include <doctest/doctest.h>

#include <random>
#include <utility>

using namespace gradblame::syntax;

namespace {

Outline outline_of(Language language, std::string_view text) {
  std::map<uint32_t, std::string_view> lines;
  for (uint32_t number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find('\n'), text.size());
    lines[number] = text.substr(0, end);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return {language, lines};
}

constexpr std::string_view kPythonSample = R"py(@torch.no_grad()
def run(model, batches):
    for index, batch in enumerate(batches):
        if index % 2: total += batch  # .detach()
        elif done("x.detach()") or stop():
            break
        else:
            out["loss"], kept = model(
                batch, scale=2 if index else 1), None
)py";

constexpr std::string_view kCppSample = R"(void train(Net& net, int rank) {
  for (int step = 0; step < 3; ++step) {
    if (rank == 0)
      continue;
    else if (step > 1) {
      auto loss = net->forward(x).item<float>();  // detach()
    }
  }
}
)";

}  // namespace

TEST_CASE("a Python outline knows blocks, and statements that share a line or span several") {
  const Outline outline = outline_of(Language::Python, kPythonSample);
  CHECK(outline.at(1)->type == Statement::Type::Decorator);
  CHECK(outline.at(2)->name == "run");
  CHECK(outline.at(3)->block_end == 9);
  CHECK(outline.at(3)->targets.size() == 2);
  REQUIRE(outline.on_line(4).size() == 2);
  CHECK(outline.on_line(4)[1].update.target == "total");
  CHECK(outline.on_line(4)[1].update.operand == "batch");
  CHECK(outline[outline.at(7)->previous].first == 5);
  CHECK(outline.at(9) == outline.at(8));
  CHECK(outline.at(8)->targets[0].key == "loss");
  CHECK(outline.at(8)->choice == 9);
  CHECK(outline.at(8)->condition.reads_variable({"index"}));
}

TEST_CASE("comments and strings are no code") {
  const Outline python = outline_of(Language::Python, kPythonSample);
  CHECK(python.code_at(5).call({"done"}) != nullptr);
  CHECK(python.calls_of("detach").empty());
  CHECK(outline_of(Language::Cpp, kCppSample).calls_of("detach").empty());
}

TEST_CASE("a C++ outline has the same terms") {
  const Outline outline = outline_of(Language::Cpp, kCppSample);
  CHECK(outline.at(1)->targets[1].variable == "rank");
  CHECK(outline.at(2)->counts);
  CHECK(outline[outline.at(3)->last_child].type == Statement::Type::Continue);
  CHECK(outline.at(5)->type == Statement::Type::ElseIf);
  CHECK(outline.at(6)->targets[0].variable == "loss");
  CHECK(outline.code_at(6).call({"item"}) != nullptr);
}

TEST_CASE("damaged source gives an outline that is in order") {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const Language language = round % 2 == 0 ? Language::Python : Language::Cpp;
    std::string text(language == Language::Python ? kPythonSample : kCppSample);
    for (int edit = 0; edit < 4; ++edit) text[random() % text.size()] = "(\"{:\n }\xff"[random() % 8];
    text.resize(text.size() - random() % (text.size() / 2));
    const Outline outline = outline_of(language, text);
    uint32_t previous = 0;
    for (const Statement& statement : outline.statements()) {
      CAPTURE(text);
      CHECK(statement.first >= std::exchange(previous, statement.first));
      CHECK(statement.first <= statement.last);
      CHECK(statement.last <= statement.block_end);
      CHECK((statement.parent == Statement::kNone || statement.parent < outline.index_of(statement)));
    }
  }
}
