#include "runtime/core/python_outline.h"

#include <doctest/doctest.h>

namespace {

std::string kept_of(std::string_view source) {
  std::string kept;
  for (const auto& line : gradblame::runtime::PythonOutline(source).lines) kept += line.masked() + "\n";
  return kept;
}

}  // namespace

TEST_CASE("a string inside an f-string's field is masked, whatever its quotes") {
  CHECK(kept_of(R"py(y = f"{login("pw")}" + x)py") == "y = f\"*************\" + x\n");
  CHECK(kept_of(R"py(y = Rt'{f'{a('pw')}'}' + x)py") == "y = Rt'**************' + x\n");
  CHECK(kept_of("y = f\"{a( # it's\n  \"pw\")}\"\nz = x") == "y = f\"**********\n********\"\nz = x\n");
}

TEST_CASE("what only looks like a field or a quote ends no string and begins none") {
  CHECK(kept_of(R"py(y = f"{a:'>{b}}" + x  # note)py") == "y = f\"*********\" + x\n");
  CHECK(kept_of(R"py(y = f"{{" + x + f"\\{a}\"")py") == "y = f\"**\" + x + f\"*******\"\n");
  CHECK(kept_of(R"py(y = x if"{" else z)py") == "y = x if\"*\" else z\n");
  CHECK(kept_of("y = 'never closed\nz = x") == "y = '************\nz = x\n");
}
