if(NOT with_cuda)
  message(FATAL_ERROR "QUANTGEMM_PEERS needs the CUDA back end")
endif()

function(add_peer name source architecture)
  add_library(${name} MODULE ${source})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES ${architecture})
  # Assertions in the mainloop would make ptxas serialize its wgmma instructions.
  target_compile_definitions(${name} PRIVATE NDEBUG)
  target_link_libraries(${name} PRIVATE cutlass_headers)
  target_link_options(${name} PRIVATE "LINKER:--exclude-libs,ALL")
endfunction()

add_peer(cutlass_peer cutlass_int8.cu 90a-real)
add_peer(cutlass_sm80_peer cutlass_int8_sm80.cu 80)
