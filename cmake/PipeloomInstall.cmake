# What "cmake --install", the archive and the wheel hold. The components:
#
#   command      the program, the libraries that it loads, and shell completion
#   executor     the libraries that need libtorch
#   development  headers, and the files for find_package(pipeloom)
#   python       the Python package, around all the above (in a wheel only)
#   bundle       copies of Abseil and protobuf, and notices (only when asked for by name)

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/pipeloom)
set(core_layers support ir flight schedules lowering viz)
set(torch_layers)
foreach(layer executor pipeline sim)
  if(TARGET pipeloom_${layer})
    list(APPEND torch_layers ${layer})
  endif()
endforeach()

# Makes the installed TARGET, which is in FOLDER, find its libraries: ours and
# the bundled ones wherever the prefix is moved, and others where they are now.
function(pipeloom_set_install_rpath target folder)
  cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
  file(RELATIVE_PATH libraries ${folder} ${CMAKE_INSTALL_FULL_LIBDIR})
  string(REGEX REPLACE "/$" "" libraries $ORIGIN/${libraries})
  set(rpath ${libraries} ${libraries}/pipeloom ${ARGN})
  if(target STREQUAL "pipeloom")
    list(APPEND rpath $ORIGIN/../lib)  # As in the build tree.
  endif()
  list(REMOVE_DUPLICATES rpath)
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${rpath})
  # To make room for another path, CMake would pad the build tree's with empty
  # entries, each of which stands for the current folder.
  set_property(TARGET ${target} PROPERTY BUILD_WITH_INSTALL_RPATH ON)
  if(NOT SKBUILD)
    set_property(TARGET ${target} PROPERTY INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
  # Unlike RUNPATH, RPATH also serves what a bundled library loads in turn.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endfunction()

# CMake leaves out of the link path what lies inside the checkout, as .venv/ does.
set(torch_rpath)
if(PIPELOOM_EXECUTOR)
  cmake_path(GET PIPELOOM_TORCH_FOLDER PARENT_PATH site_packages)
  foreach(library ${Libtorch_LIBRARY} ${Nccl_LIBRARY} ${Nccl_CUDART_LIBRARY})
    if(library)
      get_filename_component(folder ${library} DIRECTORY)
      if(SKBUILD)
        # The wheel will lie beside these, on whichever machine.
        file(RELATIVE_PATH folder ${site_packages}/pipeloom/lib ${folder})
        string(PREPEND folder $ORIGIN/)
      endif()
      list(APPEND torch_rpath ${folder})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES torch_rpath)
endif()

function(pipeloom_install_layer layer component)
  pipeloom_set_install_rpath(pipeloom_${layer} ${CMAKE_INSTALL_LIBDIR} ${ARGN})
  set(namelink NAMELINK_COMPONENT development)
  if(SKBUILD)
    # A wheel cannot hold a link, and would get a second copy.
    set(namelink NAMELINK_SKIP)
  endif()
  install(TARGETS pipeloom_${layer} EXPORT pipeloom_${component}
          LIBRARY COMPONENT ${component} ${namelink}
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  if(EXISTS ${PROJECT_SOURCE_DIR}/${layer}/include)
    install(DIRECTORY ${layer}/include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}
            COMPONENT development)
  endif()
endfunction()

foreach(layer ${core_layers})
  pipeloom_install_layer(${layer} command)
endforeach()
foreach(layer ${torch_layers})
  pipeloom_install_layer(${layer} executor ${torch_rpath})
endforeach()
set_target_properties(pipeloom PROPERTIES EXPORT_NAME command)
pipeloom_set_install_rpath(pipeloom ${CMAKE_INSTALL_BINDIR})
install(TARGETS pipeloom EXPORT pipeloom_command COMPONENT command)
install(FILES ir/src/formats/pipeloom.proto DESTINATION ${CMAKE_INSTALL_DATADIR}/pipeloom
        COMPONENT command)

function(pipeloom_install_completion shell path)
  get_filename_component(folder ${CMAKE_INSTALL_DATADIR}/${path} DIRECTORY)
  get_filename_component(name ${path} NAME)
  set(script ${PROJECT_BINARY_DIR}/completion.${shell})
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:pipeloom>\" completion ${shell}
                                OUTPUT_FILE \"${script}\" COMMAND_ERROR_IS_FATAL ANY)"
          COMPONENT command)
  install(FILES ${script} DESTINATION ${folder} RENAME ${name} COMPONENT command)
endfunction()
if(NOT CMAKE_CROSSCOMPILING AND NOT SKBUILD)
  pipeloom_install_completion(bash bash-completion/completions/pipeloom)
  pipeloom_install_completion(zsh zsh/site-functions/_pipeloom)
  pipeloom_install_completion(fish fish/vendor_completions.d/pipeloom.fish)
endif()

install(EXPORT pipeloom_command NAMESPACE pipeloom:: FILE pipeloomCoreTargets.cmake
        DESTINATION ${config_folder} COMPONENT development)
if(torch_layers)
  install(EXPORT pipeloom_executor NAMESPACE pipeloom:: FILE pipeloomExecutorTargets.cmake
          DESTINATION ${config_folder} COMPONENT development)
endif()
configure_package_config_file(cmake/pipeloomConfig.cmake.in package/pipeloomConfig.cmake
                              INSTALL_DESTINATION ${config_folder})
write_basic_package_version_file(package/pipeloomConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/pipeloomConfig.cmake
              ${PROJECT_BINARY_DIR}/package/pipeloomConfigVersion.cmake cmake/FindLibtorch.cmake
        DESTINATION ${config_folder} COMPONENT development)

# The libraries that are compiled in from their headers.
set(bundled_headers)
set(headers CLI/CLI.hpp nlohmann/json.hpp rapidjson/reader.h)
if(SKBUILD)
  list(APPEND headers pybind11/pybind11.h)
endif()
foreach(header ${headers})
  unset(found)
  find_file(found ${header} HINTS ${pybind11_INCLUDE_DIR} ${Libtorch_INCLUDE_DIR} NO_CACHE)
  if(NOT found)
    set(found ${header})
  endif()
  list(APPEND bundled_headers ${found})
endforeach()
install(CODE "set(program \"$<TARGET_FILE:pipeloom>\")
              set(folder \"${CMAKE_INSTALL_LIBDIR}/pipeloom\")
              set(search \"$<TARGET_FILE_DIR:absl::base>:$<TARGET_FILE_DIR:protobuf::libprotobuf>\")
              set(headers \"${bundled_headers}\")
              set(notices \"${CMAKE_INSTALL_DATADIR}/pipeloom/NOTICES.txt\")
              include(\"${CMAKE_CURRENT_LIST_DIR}/BundleLibraries.cmake\")"
        COMPONENT bundle EXCLUDE_FROM_ALL)

if(SKBUILD)
  install(DIRECTORY python/pipeloom/ DESTINATION . COMPONENT python
          FILES_MATCHING PATTERN *.py PATTERN *.pyi PATTERN py.typed PATTERN __pycache__ EXCLUDE)
  # PyTorch is imported before _executor is, so its libraries are loaded by then.
  foreach(extension pipeloom_python_core pipeloom_python_executor pipeloom_python_sim)
    if(TARGET ${extension})
      pipeloom_set_install_rpath(${extension} .)
      install(TARGETS ${extension} DESTINATION . COMPONENT python)
    endif()
  endforeach()
  install(SCRIPT cmake/KeepRelativePaths.cmake COMPONENT python)
elseif(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME pipeloom-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} pipeloom command /
                                   ${PROJECT_BINARY_DIR} pipeloom bundle /)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
