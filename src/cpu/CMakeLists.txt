file(GLOB cpu_sources CONFIGURE_DEPENDS *.cpp)
target_sources(quantgemm PRIVATE ${cpu_sources})
