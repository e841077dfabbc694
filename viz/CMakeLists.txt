pipeloom_add_library(
  viz
  PUBLIC pipeloom::ir pipeloom::lowering
  PRIVATE pipeloom::schedules pipeloom::support nlohmann_json::nlohmann_json
  COLD draw reports)

# The HTML page's sources become string constants.
foreach(file page.html page.css model.js draw.js page.js)
  string(MAKE_C_IDENTIFIER ${file} variable)
  file(READ src/html/${file} ${variable})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/html/${file})
endforeach()
set(generated ${PROJECT_BINARY_DIR}/generated)
configure_file(src/html/sources.h.in ${generated}/html_sources.h @ONLY)
target_include_directories(pipeloom_viz PRIVATE ${generated})
