# Runs when a wheel is filled. Drops this machine's folders from every search
# path in it, such as the one that conda's compiler adds.

set(prefix $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX})
file(GLOB files ${prefix}/bin/* ${prefix}/*.so ${prefix}/lib/*.so*)
foreach(file ${files})
  file(READ_ELF ${file} RPATH folders)
  list(FILTER folders INCLUDE REGEX "^\\$ORIGIN")
  list(JOIN folders : path)
  file(RPATH_SET FILE ${file} NEW_RPATH ${path})
endforeach()
