"""The vLLM plug-in, which `_quantgemm_vllm` imports when `--quantization` selects it."""
