find_package(PkgConfig REQUIRED)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
target_link_libraries(gradblame_viz PUBLIC PkgConfig::UTF8PROC)

# Graphviz's layout is linked in as a built-in, so that the program needs no plugin folder and no `dot`.
pkg_check_modules(GRAPHVIZ IMPORTED_TARGET libgvc libcgraph)
find_library(GRAPHVIZ_DOT_LAYOUT gvplugin_dot_layout HINTS ${GRAPHVIZ_libgvc_LIBDIR} PATH_SUFFIXES graphviz)
if(GRAPHVIZ_FOUND AND GRAPHVIZ_DOT_LAYOUT)
  target_link_libraries(gradblame_viz PUBLIC PkgConfig::GRAPHVIZ ${GRAPHVIZ_DOT_LAYOUT})
  set_source_files_properties(viz/graphviz.cpp PROPERTIES COMPILE_DEFINITIONS GRADBLAME_HAS_GRAPHVIZ)
  set_target_properties(gradblame PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
else()
  message(WARNING "Graphviz (libgraphviz-dev) was not found, so this gradblame will draw no pictures")
endif()

# The manual and the page's own files become part of the program. See viz/embedded.h.
file(GLOB embedded CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/findings/*.md ${PROJECT_SOURCE_DIR}/viz/page/*)
set(embedded_source ${PROJECT_BINARY_DIR}/generated/embedded_files.cpp)
add_custom_command(
  OUTPUT ${embedded_source}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DFILES=${embedded}" -DOUTPUT=${embedded_source}
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${embedded} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  COMMENT "Embedding the manual and the page"
  VERBATIM)
target_sources(gradblame_viz PRIVATE ${embedded_source})
set_source_files_properties(${embedded_source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
