"""vLLM's entry point, which every vLLM process runs.

It lies outside the package, so that quantgemm is imported only if `--quantization` selects it.
"""

from typing import Any

NAME = "quantgemm"
# The plug-in subclasses vLLM's loader and layer methods, which change between minor releases.
SUPPORTED_RELEASE = "0.36"


def _create_config() -> Any:
    import vllm

    from quantgemm import Error

    if vllm.__version__.split(".")[:2] != SUPPORTED_RELEASE.split("."):
        raise Error(f"vLLM is {vllm.__version__}; quantgemm requires vLLM {SUPPORTED_RELEASE}")
    from quantgemm.integrations.vllm.config import QuantgemmConfig

    return QuantgemmConfig()


def register_plugin() -> None:
    from vllm.model_executor.layers import quantization

    @quantization.register_quantization_config(NAME)
    class ConfigFactory(quantization.QuantizationConfig):
        """Has the class methods that vLLM calls. Its instances are `QuantgemmConfig`s."""

        def __new__(cls) -> Any:
            return _create_config()

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return _create_config()  # vLLM has edited `config`, so the loader reads the original.

        @classmethod
        def override_quantization_method(
            cls, hf_quant_cfg: Any, user_quant: str | None, *_: Any, **__: Any
        ) -> str | None:
            return NAME if user_quant == NAME else None

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []
