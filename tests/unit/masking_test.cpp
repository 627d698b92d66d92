#include "analyzer/syntax/masking.h"

#include <doctest/doctest.h>

using gradblame::syntax::masked_cpp;

TEST_CASE("C++ keeps its columns, its keys and the names of ranks, and no other text") {
  CHECK(masked_cpp("f(\"token\\n\", 1e-12, 4096);  // why\n") == "f(\"*******\", 1e-12, 4096);        \n");
  CHECK(masked_cpp("auto a = out[\"aux\"] + getenv(\"RANK\");\n") == "auto a = out[\"aux\"] + getenv(\"RANK\");\n");
  CHECK(masked_cpp("auto key = R\"(one\ntwo)\";\nint pin = 73519046;\n") ==
        "auto key = R\"(***\n***)\";\nint pin = ________;\n");
  CHECK(masked_cpp("#define KEY \"token\"\n") == "#define KEY *******\n");
}
