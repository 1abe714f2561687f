"""Runs vLLM's CUDA wheel on a CPU, and reads log-probabilities from it.

The wheel has vLLM's CPU platform without its C++ kernels. Importing this module replaces those
that generation needs with torch code, and makes Triton interpret the others. Worker processes
import it as the module of `Worker`.
"""

import contextlib
import copy
import gc
import multiprocessing
import os

import pytest
import torch

if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
    # The patches are global and hide the GPU, so they cannot share a process with other tests.
    pytest.skip("scripts/test-engines runs these tests with vLLM", allow_module_level=True)

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",  # Otherwise vLLM disables Triton, which has no driver here.
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # For functions that inspect a worker's model.
    # No connection leaves the loopback interface.
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.models import registry
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.executor import multiproc_executor
from vllm.v1.worker.cpu_worker import CPUWorker

import quantgemm
from quantgemm.integrations.engines.options import Options

# Unequal lengths, so that a batch has several requests in different phases.
PROMPTS = [[(7 * index + length) % 95 + 1 for index in range(length)] for length in (12, 5)]
GENERATED_TOKEN_COUNT = 3
ENGINE_OPTIONS = {
    "worker_cls": f"{__name__}.Worker",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 1 << 24,
    "max_logprobs": -1,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
}
# For `compute_logprob_error` in float32. The usual error is 1e-6. The limit is above the effect of
# an activation that rounds to another code, and below that of leaving activations unquantized.
TOLERANCE = 2e-3


class Worker(CPUWorker):
    pass


def _view_slots(kv_cache):
    """The cache as [blocks, heads, slots, 2, head size], for keys and values."""
    slots = kv_cache.unflatten(-1, (2, -1))
    return slots.view(torch.float8_e4m3fn) if slots.itemsize == 1 else slots


def _get_cache_scales(layer):
    return torch.tensor([[layer._k_scale_float], [layer._v_scale_float]])


def _store_keys_and_values(self, layer, key, value, kv_cache, slot_mapping):
    slots = _view_slots(kv_cache)
    entries = torch.stack([key, value], -2) / _get_cache_scales(layer)
    for entry, slot in zip(entries, slot_mapping.tolist(), strict=False):
        if slot >= 0:
            block, offset = divmod(slot, slots.shape[2])
            slots[block, :, offset] = entry


def _compute_attention(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
    if attn_metadata is None:
        return output.zero_()
    assert attn_metadata.causal and self.alibi_slopes is None and not self.logits_soft_cap
    starts = attn_metadata.query_start_loc.tolist()
    for request, length in enumerate(attn_metadata.seq_lens.tolist()):
        assert self.sliding_window < 0 or length <= self.sliding_window
        tokens = slice(starts[request], starts[request + 1])
        blocks = [_view_slots(kv_cache)[i].float() for i in attn_metadata.block_table[request]]
        history = torch.cat(blocks, 1)[:, :length] * _get_cache_scales(layer)
        keys, values = history.repeat_interleave(self.num_queries_per_kv, 0).unbind(2)
        scores = torch.einsum("qhd,hkd->hqk", query[tokens].float(), keys) * self.scale
        is_future = torch.ones(scores.shape[1:]).triu(length - scores.shape[1] + 1).bool()
        scores = scores.masked_fill(is_future, -torch.inf)
        normalizer = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            normalizer = normalizer.logaddexp(self.sinks.float().view(-1, 1, 1))
        output[tokens] = torch.einsum("hqk,hkd->qhd", (scores - normalizer).exp(), values)
    return output


def apply_float_experts(self, layer, x, topk_weights, topk_ids, **_):
    """The `apply` of a MoE method whose weights are in floating point."""
    assert layer.activation.value == "silu" and layer.expert_map is None
    gate_up, down = layer.w13_weight[topk_ids].float(), layer.w2_weight[topk_ids].float()
    gate, up = torch.einsum("tenk,tk->ten", gate_up, x.float()).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up
    return torch.einsum("tenk,tek,te->tn", down, hidden, topk_weights.float()).to(x.dtype)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.gelu_new = None  # Looked up, but not called with `custom_ops` disabled.
layer_utils.check_cpu_sgl_kernel = lambda *_: False
cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
cpu_attn._get_attn_isa = lambda *_: "vec"
cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda *_: True)
cpu_attn.CPUAttentionBackend.supports_batch_invariance = classmethod(lambda *_: True)
cpu_attn.CPUAttentionBackendImpl.do_kv_cache_update = _store_keys_and_values
cpu_attn.CPUAttentionBackendImpl.forward = _compute_attention
UnquantizedFusedMoEMethod.process_weights_after_loading = lambda self, layer: None
UnquantizedFusedMoEMethod.get_fused_moe_quant_config = lambda self, layer: None
UnquantizedFusedMoEMethod.apply = apply_float_experts
# A new process would take 20 s to import vLLM again.
registry._run_in_subprocess = lambda function: function()
multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
gc.collect = lambda *_: 0  # Ten calls per engine, of a second each.


@contextlib.contextmanager
def start_engine(directory, **options):
    engine = None
    try:
        engine = vllm.LLM(str(directory), **copy.deepcopy(ENGINE_OPTIONS) | options)
        yield engine
    finally:
        if engine is not None:
            engine.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def start_plugin(directory, **options):
    """`options` are the plug-in's and those of `vllm.LLM`."""
    own = {key: options.pop(key) for key in Options._fields if key in options}
    defaults = {"quantization": "quantgemm", "dtype": "float32"}
    return start_engine(directory, additional_config={"quantgemm": own}, **defaults | options)


def load_reference(directory, *arguments, **options):
    return quantgemm.from_pretrained(directory, *arguments, dtype=torch.float32, **options)


def generate_logprobs(engine, prompts=PROMPTS, **options):
    """For each prompt, its tokens with the generated ones, and [tokens - 1, vocabulary]."""
    sampling = vllm.SamplingParams(
        temperature=0,
        max_tokens=GENERATED_TOKEN_COUNT,
        ignore_eos=True,
        detokenize=False,
        logprobs=-1,
        prompt_logprobs=-1,
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = []
    for result in engine.generate(requests, sampling, use_tqdm=False, **options):
        positions = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        logprobs = [
            [position[token].logprob for token in sorted(position)] for position in positions
        ]
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        results.append((tokens, torch.tensor(logprobs)))
    return results


@torch.no_grad()
def compute_logprob_error(results, reference):
    """The median over positions of the difference from the transformers model `reference`.

    It is relative to the spread of a position's log-probabilities, so unrelated ones give 1.4.
    The median, since a rounding difference can select another expert or code at a position.
    Returns the largest over the prefill and the decode positions of each request.
    """
    errors = []
    for tokens, actual in results:
        expected = reference(torch.tensor([tokens[:-1]])).logits[0].float().log_softmax(-1)
        by_position = (actual - expected).square().mean(-1).sqrt() / expected.std(-1)
        phases = by_position.tensor_split([-GENERATED_TOKEN_COUNT])
        errors += [phase.median() for phase in phases]
    return torch.stack(errors).max().item()
