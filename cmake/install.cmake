# What a wheel holds, and what `cmake --install` gives.
option(GRADBLAME_BUNDLE "Install the program's shared libraries beside it, with their licence notices" OFF)

install(TARGETS gradblame DESTINATION ${GRADBLAME_HOME}/bin)
# The recorder ships as source, and is compiled for the user's own torch.
install(DIRECTORY runtime trace DESTINATION ${GRADBLAME_HOME}/src)

set_target_properties(gradblame PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
if(GRADBLAME_BUNDLE)
  # DT_RPATH, unlike DT_RUNPATH, also serves the libraries' own needs, and goes before a cluster's LD_LIBRARY_PATH.
  set_target_properties(gradblame PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
  target_link_options(gradblame PRIVATE LINKER:--disable-new-dtags)
  install(CODE "
    set(program \"$<TARGET_FILE:gradblame>\")
    set(home \"\${CMAKE_INSTALL_PREFIX}/${GRADBLAME_HOME}\")
    set(parser_releases \"${GRADBLAME_PARSER_RELEASES}\")
    set(header_libraries \"${fmt_DIR};${CLI11_DIR};${nlohmann_json_DIR};${tomlplusplus_DIR}\")")
  install(SCRIPT cmake/bundle.cmake)
endif()

# In a wheel, scikit-build-core adds the Python files and pip writes bin/gradblame.
if(NOT SKBUILD)
  install(DIRECTORY python/gradblame/ DESTINATION ${GRADBLAME_HOME} PATTERN __pycache__ EXCLUDE)
  file(CREATE_LINK ../${GRADBLAME_HOME}/bin/gradblame ${PROJECT_BINARY_DIR}/program-link SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/program-link DESTINATION bin RENAME gradblame)
  install(CODE "
    foreach(shell bash zsh)
      execute_process(COMMAND \"$<TARGET_FILE:gradblame>\" completion \${shell}
                      OUTPUT_FILE \"${PROJECT_BINARY_DIR}/completion.\${shell}\" COMMAND_ERROR_IS_FATAL ANY)
    endforeach()")
  install(FILES ${PROJECT_BINARY_DIR}/completion.bash DESTINATION share/bash-completion/completions RENAME gradblame)
  install(FILES ${PROJECT_BINARY_DIR}/completion.zsh DESTINATION share/zsh/site-functions RENAME _gradblame)
endif()
