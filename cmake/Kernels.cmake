# Where nvcc leaves its intermediate files, if the simulator needs the PTX among them.
set(PTX_FOLDER "${PROJECT_BINARY_DIR}/ptx")

set(GENERATED_FOLDER "${PROJECT_BINARY_DIR}/generated")
set(variants "${PROJECT_SOURCE_DIR}/jax_cutlass/_cuda/plans/variants.py")
set(variant_writer "${CMAKE_CURRENT_LIST_DIR}/write_variants.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${variants}" "${variant_writer}")
execute_process(COMMAND "${Python_EXECUTABLE}" "${variant_writer}" "${variants}" "${GENERATED_FOLDER}/variants"
                COMMAND_ERROR_IS_FATAL ANY)

# Links an object library into <module>, whose property OBJECT_LIBRARIES lists them all.
function(link_objects module library)
  target_link_libraries(${module} PRIVATE ${library})
  set_property(TARGET ${module} APPEND PROPERTY OBJECT_LIBRARIES ${library})
endfunction()

# add_kernels(<module> <name> TARGETS ... SOURCES ...) compiles kernels against CUTLASS and links them into <module>.
# A target is what follows nvcc's `-gencode=arch=`.
function(add_kernels module name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "TARGETS;SOURCES")
  if(NOT arg_SOURCES)
    return()
  endif()

  set(launcher "${Python_EXECUTABLE}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_ptxas.py")
  if(NOT JAX_CUTLASS_CHECK_KERNELS)
    list(APPEND launcher --warn-only)
  endif()
  if(JAX_CUTLASS_REGISTER_REPORT)
    list(APPEND launcher --report)
  endif()
  list(APPEND launcher -- ${CMAKE_CUDA_COMPILER_LAUNCHER})

  add_library(${name} OBJECT ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_COMPILER_LAUNCHER "${launcher}")
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/cpp" "${GENERATED_FOLDER}")
  target_include_directories(${name} SYSTEM PRIVATE "${CUTLASS_INCLUDE_DIR}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # In every build type: a device-side assert is a function call, around which ptxas serialises wgmma.
  target_compile_definitions(${name} PRIVATE NDEBUG)
  list(TRANSFORM arg_TARGETS PREPEND -gencode=arch= OUTPUT_VARIABLE options)
  if(JAX_CUTLASS_SIMULATOR)
    file(MAKE_DIRECTORY "${PTX_FOLDER}/${name}")
    list(APPEND options --keep "--keep-dir=${PTX_FOLDER}/${name}")
  endif()
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=--verbose;${options}>"
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
  link_objects(${module} ${name})
endfunction()
