# Nearly every file of the program reads the same headers, and parsing them is about half of its compile time.
target_precompile_headers(gradblame_analyzer PRIVATE
  <algorithm> <array> <chrono> <filesystem> <fstream> <functional> <numeric> <ranges> <set> <span> <unordered_set>
  <fmt/format.h> <analyzer/model/job.h>)
foreach(target gradblame_viz gradblame_resolver gradblame unit_tests)
  if(TARGET ${target})
    target_precompile_headers(${target} REUSE_FROM gradblame_analyzer)
  endif()
endforeach()
