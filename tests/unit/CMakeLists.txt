find_package(doctest REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# It must be the first to include doctest.
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set(session ${PROJECT_SOURCE_DIR}/runtime/core/session.cpp)
set(tested runtime/core/python_outline runtime/core/python_strings runtime/core/symbol_patch runtime/ledger/key
           runtime/values/scan cli/looker)
list(TRANSFORM tested REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0.cpp")
add_executable(unit_tests EXCLUDE_FROM_ALL ${sources} ${session} ${tested})
# As in torch's libraries, the linkage table is read-only.
target_link_options(unit_tests PRIVATE LINKER:-z,relro,-z,now)
target_link_libraries(unit_tests PRIVATE gradblame_trace gradblame_analyzer gradblame_viz gradblame_resolver doctest::doctest)
target_compile_definitions(unit_tests PRIVATE GRADBLAME_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
add_test(NAME unit_tests COMMAND unit_tests)

# The recorder's threads are tested apart, so that a build with ThreadSanitizer is short.
add_executable(writer_tests EXCLUDE_FROM_ALL main.cpp trace_writer_test.cpp ${session})
target_link_libraries(writer_tests PRIVATE gradblame_trace doctest::doctest)

add_executable(reader_fuzzer EXCLUDE_FROM_ALL ../fuzz/reader_fuzzer.cpp)
target_link_libraries(reader_fuzzer PRIVATE gradblame_trace gradblame_analyzer)
target_link_options(reader_fuzzer PRIVATE -fsanitize=fuzzer)
