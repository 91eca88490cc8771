# The extension's own objects, linked to a PTX interpreter in place of the CUDA runtime. See docs/testing.md.

query_package(cuobjdump nvidia-cuda-cuobjdump "package.locate_file('nvidia/cu13/bin/cuobjdump')")
set(ptx "${CMAKE_CURRENT_BINARY_DIR}/kernels.ptx")
add_custom_command(OUTPUT "${ptx}" COMMAND "${cuobjdump}" --dump-ptx $<TARGET_FILE:_native> > "${ptx}" DEPENDS _native)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
get_target_property(object_libraries _native OBJECT_LIBRARIES)
list(TRANSFORM object_libraries REPLACE "(.+)" "$<TARGET_OBJECTS:\\1>")
add_library(simulator MODULE ${sources} ${object_libraries} "${ptx}")
target_include_directories(simulator PRIVATE "${PROJECT_SOURCE_DIR}/cpp")
target_include_directories(simulator SYSTEM PRIVATE ${XLA_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(simulator PRIVATE PTX_PATH="${ptx}")
target_compile_options(simulator PRIVATE -O2 -Wall -fwrapv -fno-strict-aliasing -ffp-contract=off)
target_link_options(simulator PRIVATE LINKER:-Bsymbolic)
