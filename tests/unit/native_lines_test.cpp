#include <doctest/doctest.h>

#include "analyzer/lore/files.h"
#include "analyzer/stacks/lines.h"
#include "resolver/excerpts.h"
#include "resolver/names.h"
#include "trace/codec.h"

namespace gradblame {
namespace {

Lines some_lines() {
  Lines lines;
  lines.places[{"ab12", 0x4f2a}] = {{"/src/train.cpp", "main", 12, 3, 9, 10, Origin::User},
                                    {"/torch/include/ATen/core/TensorBody.h", "detach", 7, 0, 0, 6, Origin::Torch}};
  lines.source[{"/src/train.cpp", 12}] = "  x = y.detach();\n";
  lines.problems["/src/model.h"] = "it could not be read";
  return lines;
}

std::string_view marked(std::string_view line, uint32_t column) {
  Place place{.column = column};
  resolver::mark_call(place, line);
  return place.end_column == 0 ? "" : line.substr(place.column - 1, place.end_column - place.column);
}

TEST_CASE("a file of lines reads back as it was written") {
  CHECK(Lines::parse(some_lines().serialize()) == some_lines());
}

TEST_CASE("a file of lines that is cut or changed anywhere is refused") {
  const std::string whole = some_lines().serialize();
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string changed = whole;
    changed[at] ^= 1;
    CHECK_THROWS_AS(Lines::parse(changed), trace::FormatError);
    CHECK_THROWS_AS(Lines::parse(whole.substr(0, at)), trace::FormatError);
  }
}

TEST_CASE("function names lose their types") {
  using resolver::plain_function_name;
  CHECK(plain_function_name("_ZN3Net7forwardERKN2at6TensorE") == "Net::forward");
  CHECK(plain_function_name("_Z5trainI3NetEvRT_") == "train");
  CHECK(plain_function_name("_ZNK3NetltERKS_") == "Net::operator<");
  CHECK(plain_function_name("_ZN12_GLOBAL__N_13fitEv") == "fit");
  CHECK(plain_function_name("_ZZ4mainENKUlvE_clEv") == "main::lambda");
  CHECK(plain_function_name("_Z9constrainIiEvT_") == "constrain");
  CHECK(plain_function_name("_Z14apply_operatorv") == "apply_operator");
  CHECK(plain_function_name("f") == "f");
}

TEST_CASE("headers of LibTorch and the standard library are not the user's") {
  CHECK(origin_of_source("/opt/libtorch/include/ATen/core/TensorBody.h") == Origin::Torch);
  CHECK(origin_of_source("/opt/libtorch/include/torch/csrc/api/include/torch/nn/pimpl.h") == Origin::Torch);
  CHECK(origin_of_source("/usr/include/c++/12/bits/invoke.h") == Origin::Torch);
  CHECK(origin_of_source("/usr/include/boost/any.hpp") == Origin::Library);
  CHECK(origin_of_source("/home/torch/train.cpp") == Origin::User);
}

TEST_CASE("a call's column is widened to the call") {
  CHECK(marked("x = head(y.detach());", 18) == "detach()");
  CHECK(marked("x = head(y.detach());", 5) == "head(y.detach())");
  CHECK(marked("x = y.item<double>();", 19) == "item<double>()");
  CHECK(marked("x = head(y,", 9).empty());
  CHECK(marked("x", 40).empty());
}

}  // namespace
}  // namespace gradblame
