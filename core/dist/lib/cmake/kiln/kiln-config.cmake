# Defines the target kiln::kiln for find_package(kiln). Its paths are relative to this file, so the
# installed tree can be moved.
if(NOT TARGET kiln::kiln)
  get_filename_component(_kiln_folder "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_kiln_prefix "${_kiln_folder}/../../.." ABSOLUTE)
  add_library(kiln::kiln SHARED IMPORTED)
  set_target_properties(kiln::kiln PROPERTIES
    IMPORTED_LOCATION "${_kiln_prefix}/lib/libkiln.so.0"
    IMPORTED_SONAME libkiln.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_kiln_prefix}/include")
  unset(_kiln_folder)
  unset(_kiln_prefix)
endif()
