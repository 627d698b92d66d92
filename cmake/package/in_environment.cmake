# Installed as <environment>/share/cmake/gradblame/gradblameConfig.cmake. The package itself lies in site-packages.
file(GLOB gradblame_configs "${CMAKE_CURRENT_LIST_DIR}/../../../lib*/python*/*-packages/gradblame/cmake/gradblameConfig.cmake")
if(gradblame_configs)
  list(GET gradblame_configs 0 gradblame_config)
  include("${gradblame_config}")
else()
  set(gradblame_FOUND FALSE)
  set(gradblame_NOT_FOUND_MESSAGE "set gradblame_DIR to the folder that `gradblame cmake-dir` prints")
endif()
