# toml++ is used as headers only, so the program needs no library of it at run time.
find_package(tomlplusplus REQUIRED)
target_include_directories(gradblame_analyzer SYSTEM PRIVATE
                           $<TARGET_PROPERTY:tomlplusplus::tomlplusplus,INTERFACE_INCLUDE_DIRECTORIES>)
# Among these are TOML 1.1's, which other tools' tables in pyproject.toml may use.
target_compile_definitions(gradblame_analyzer PRIVATE TOML_ENABLE_UNRELEASED_FEATURES=1)

set_source_files_properties(viz/ci/sarif.cpp PROPERTIES COMPILE_DEFINITIONS GRADBLAME_VERSION="${PROJECT_VERSION}")
