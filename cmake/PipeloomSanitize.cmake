# Sanitized builds, as "./dev sanitize" makes them.

set(PIPELOOM_SANITIZE "" CACHE STRING "address (which includes undefined), thread, or empty")
set_property(CACHE PIPELOOM_SANITIZE PROPERTY STRINGS "" address thread)

if(PIPELOOM_SANITIZE STREQUAL "address")
  # With UBSan's null checks on, GCC cannot compile Abseil's hash tables. ASan sees such a fault.
  set(pipeloom_sanitizer -fsanitize=address,undefined -fno-sanitize-recover=all
                         -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
elseif(PIPELOOM_SANITIZE STREQUAL "thread")
  set(pipeloom_sanitizer -fsanitize=thread)
elseif(PIPELOOM_SANITIZE)
  message(FATAL_ERROR "PIPELOOM_SANITIZE is \"${PIPELOOM_SANITIZE}\"; choose address or thread")
endif()
add_link_options(${pipeloom_sanitizer})

# Under a sanitizer Abseil's and protobuf's headers change their layouts, which
# the prebuilt libraries do not. So the headers are not told.
set(pipeloom_sanitizer_options
    ${pipeloom_sanitizer} -O0 -g1 -w -U__SANITIZE_ADDRESS__ -U__SANITIZE_THREAD__ -U__has_feature)

# Instruments the folders added from here on, if `kind` is the chosen sanitizer.
macro(pipeloom_sanitize_from_here kind)
  if(PIPELOOM_SANITIZE STREQUAL "${kind}")
    add_compile_options(${pipeloom_sanitizer_options})
  endif()
endmacro()
