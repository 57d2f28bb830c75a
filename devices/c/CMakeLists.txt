cmake_minimum_required(VERSION 3.16)
project(bt_edge VERSION 1.0.0 LANGUAGES C) # of the C interface
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

option(BUILD_SHARED_LIBS "Build a shared library" ON)
set(ORT "" CACHE PATH "onnxruntime's prefix: a conda environment with onnxruntime-cpp, or an unpacked release")

# Some of onnxruntime's own CMake packages name the wrong folder for their headers.
find_path(ORT_INCLUDE_DIR onnxruntime_c_api.h HINTS "${ORT}/include" PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime HINTS "${ORT}/lib" "${ORT}/lib64")
if(NOT ORT_INCLUDE_DIR OR NOT ORT_LIBRARY)
  message(FATAL_ERROR "onnxruntime's header or library was not found; name its prefix with -DORT=FOLDER")
endif()
get_filename_component(ORT_LIBRARY_DIR "${ORT_LIBRARY}" DIRECTORY)

add_library(bt_edge bt_edge.c)
add_library(bt_edge::bt_edge ALIAS bt_edge)
target_compile_features(bt_edge PRIVATE c_std_99)
target_include_directories(bt_edge SYSTEM PRIVATE "${ORT_INCLUDE_DIR}")
target_include_directories(bt_edge PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>")
target_link_libraries(bt_edge PRIVATE "${ORT_LIBRARY}")
# conda's onnxruntime needs the newer libstdc++ that lies beside it, so a C++ program must take that one too.
target_link_directories(bt_edge INTERFACE "${ORT_LIBRARY_DIR}")
set_target_properties(
  bt_edge PROPERTIES
  PUBLIC_HEADER bt_edge.h
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  POSITION_INDEPENDENT_CODE ON
  INSTALL_RPATH_USE_LINK_PATH ON
)

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  add_executable(classify classify.c)
  target_link_libraries(classify PRIVATE bt_edge)
endif()

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/bt_edge")
install(TARGETS bt_edge EXPORT bt_edge INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT bt_edge NAMESPACE bt_edge:: FILE bt_edgeConfig.cmake DESTINATION "${package_dir}")
write_basic_package_version_file(bt_edgeConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/bt_edgeConfigVersion.cmake" DESTINATION "${package_dir}")

# The paths are relative to the file, so that `cmake --install --prefix` and a later move both work.
file(RELATIVE_PATH PC_TO_INCLUDE_DIR "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(bt_edge.pc.in bt_edge.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/bt_edge.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
