# The extension's own objects, linked to a PTX interpreter in place of the CUDA runtime. See docs/testing.md.

file(GLOB sources CONFIGURE_DEPENDS *.cc)
get_target_property(object_libraries _native OBJECT_LIBRARIES)
list(TRANSFORM object_libraries REPLACE "(.+)" "$<TARGET_OBJECTS:\\1>")
add_library(simulator MODULE ${sources} ${object_libraries})
target_include_directories(simulator PRIVATE "${PROJECT_SOURCE_DIR}/cpp")
target_include_directories(simulator SYSTEM PRIVATE ${XLA_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(simulator PRIVATE PTX_FOLDER="${PTX_FOLDER}")
target_compile_options(simulator PRIVATE -O2 -Wall -fwrapv -fno-strict-aliasing -ffp-contract=off)
target_link_options(simulator PRIVATE LINKER:-Bsymbolic)

# nvcc keeps hundreds of megabytes beside the PTX.
add_custom_command(TARGET simulator POST_BUILD COMMAND find "${PTX_FOLDER}" -type f ! -name *.ptx -delete VERBATIM)
