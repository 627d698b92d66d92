# toml++ is used as headers only, so the program needs no library of it at run time.
find_package(tomlplusplus REQUIRED)
target_include_directories(gradblame_analyzer SYSTEM PRIVATE
                           $<TARGET_PROPERTY:tomlplusplus::tomlplusplus,INTERFACE_INCLUDE_DIRECTORIES>)

set_source_files_properties(viz/ci/sarif.cpp PROPERTIES COMPILE_DEFINITIONS GRADBLAME_VERSION="${PROJECT_VERSION}")
