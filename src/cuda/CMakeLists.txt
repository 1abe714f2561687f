require_cutlass()

function(add_device_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/.. ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${name} PRIVATE cutlass_headers CUDA::cudart_static)
  target_link_libraries(quantgemm PRIVATE ${name})
  if(QUANTGEMM_CHECK_KERNELS)
    set_property(TARGET ${name} PROPERTY CUDA_COMPILER_LAUNCHER
                 ${PROJECT_SOURCE_DIR}/cmake/check_kernels ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endfunction()

set(report_spills -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
file(GLOB streaming_instances CONFIGURE_DEPENDS streaming/*.cu)
set_source_files_properties(mma/tuned.cu ${streaming_instances} PROPERTIES COMPILE_OPTIONS ${report_spills})

file(GLOB portable_sources CONFIGURE_DEPENDS
     common/*.cu quantize/*.cu epilogue/*.cu mma/*.cu mma/*.cpp streaming/*.cu streaming/*.cpp ../dispatch/*.cu)
add_device_objects(quantgemm_portable ${portable_sources})
target_compile_definitions(quantgemm_portable PRIVATE "QUANTGEMM_WITH_WGMMA=$<IN_LIST:90,${architectures}>")

if(90 IN_LIST architectures)
  file(GLOB hopper_sources CONFIGURE_DEPENDS wgmma/*.cu wgmma/*.cpp)
  add_device_objects(quantgemm_hopper ${hopper_sources})
  set_target_properties(quantgemm_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_compile_options(quantgemm_hopper PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${report_spills}>)
endif()
target_link_libraries(quantgemm PRIVATE CUDA::cudart_static)
