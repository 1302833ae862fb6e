"""The private names of Megatron and torch that we gather exist, and take the arguments that we give them."""

import ast
import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.metadata import TensorProperties

from nemo_rl_lite import worker as worker_package
from nemo_rl_lite.worker.ops import torch_compat


@pytest.fixture
def on_the_worker(one_rank_policy):
    """Runs a function in a worker's process, which has Megatron imported and a model built."""
    return lambda function: one_rank_policy.workers.apply(function)[0]


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_no_other_module_of_the_worker_uses_a_librarys_private_name():
    def uses_one(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr) and ast.unparse(node.value) != "self":
                return True
            if isinstance(node, ast.Import | ast.ImportFrom) and re.search(r"[ .]_[a-z]", ast.unparse(node)):
                return True
        return False

    files = Path(worker_package.__file__).parent.rglob("*.py")
    assert {file.name for file in files if uses_one(file)} == {"compat.py", "torch_compat.py", "cpu_patches.py"}


@pytest.mark.parametrize(
    ("operator", "positional", "named", "results"),
    [
        ("_flash_attention_forward", "query key value", "return_debug_mask", 5),
        ("_flash_attention_backward", "grad_out query key value out logsumexp", "rng_state unused", 3),
    ],
)
def test_flash_attentions_operators_take_our_arguments_and_need_no_others(operator, positional, named, results):
    schema = getattr(torch.ops.aten, operator).default._schema
    lengths = torch.zeros(2, dtype=torch.int32)
    options = torch_compat.VarlenFlashAttention(lengths, lengths, 2, 2, causal=True, scale=1.0, window=3)._options()
    names = [argument.name for argument in schema.arguments]
    required = {argument.name for argument in schema.arguments if not argument.has_default_value()}
    assert names[: len(positional.split())] == positional.split()
    assert required <= {*positional.split(), *named.split(), *options} <= set(names)
    assert len(schema.returns) == results


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This build of torch has no oneDNN.")
def test_onednns_linear_is_a_matrix_product():
    inputs = torch.randn(3, 5)
    weight = torch.randn(4, 5)
    torch.testing.assert_close(torch_compat.onednn_linear(inputs, weight), inputs @ weight.T)


def test_all_tensors_are_scaled_in_place():
    tensors = [torch.ones(2), torch.ones(1)]
    torch_compat.scale_all_(tensors, 0.5)
    assert [tensor.tolist() for tensor in tensors] == [[0.5, 0.5], [0.5]]


def test_a_tensors_properties_are_pickled_as_their_dtype_alone():
    torch_compat.keep_checkpoint_metadata_portable()
    properties = TensorProperties(torch.bfloat16, pin_memory=True)
    assert pickle.loads(pickle.dumps(properties)) == TensorProperties(torch.bfloat16)


def test_the_context_carrier_sets_only_the_format_of_megatrons_packed_seq_params(on_the_worker):
    def fields(worker):
        from nemo_rl_lite.worker.megatron.compat import ContextCarrier

        return {name: value for name, value in vars(ContextCarrier("ours")).items() if value is not None}

    assert on_the_worker(fields) == {"qkv_format": "thd", "context": "ours"}


def test_megatrons_mlp_calls_our_activation(on_the_worker):
    def activation(worker):
        return type(worker.backend.model.decoder.layers[1].mlp.activation_func).__name__

    assert on_the_worker(activation) == "SwiGLU"


def test_with_a_capacity_factor_megatrons_dispatcher_counts_the_tokens_that_are_sent(on_the_worker):
    def options_and_source(worker):
        from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

        from nemo_rl_lite.worker.megatron.compat import unrouted_padding_options

        return unrouted_padding_options(4), inspect.getsource(MoEAlltoAllTokenDispatcher.preprocess)

    [option], source = on_the_worker(options_and_source)
    counted = r"self\.num_out_tokens = num_local_tokens_per_expert\.sum\(\)"
    assert re.search(rf"self\.config\.{option} is not None(?:(?!else:).)*{counted}", source, re.DOTALL)


def test_megatrons_linear_layers_add_to_main_grad_through_the_names_that_we_set(on_the_worker):
    def sources(worker):
        from megatron.core.extensions import transformer_engine
        from megatron.core.tensor_parallel import layers

        stand_in = layers.fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32
        return inspect.getsource(layers), inspect.getsource(transformer_engine), parameters(stand_in)

    layers, transformer_engine, stand_in_parameters = on_the_worker(sources)
    call = r"fused_weight_gradient_mlp_cuda\.wgrad_gemm_accum_fp32\(\s*total_input, grad_output, weight\.main_grad\s*\)"
    assert re.search(call, layers)
    assert stand_in_parameters == ["inputs", "output_gradient", "total"]
    assert "gradient_accumulation_fusion=self.gradient_accumulation_fusion" in layers
    assert "module.fuse_wgrad_accumulation" in transformer_engine


def test_the_global_buffers_are_those_that_megatrons_layers_are_given(on_the_worker):
    def is_listed(worker):
        from megatron.core import parallel_state

        from nemo_rl_lite.worker.megatron.compat import global_buffers

        scratch = parallel_state.get_global_memory_buffer().get_tensor([2], torch.float32, "test")
        return scratch.data_ptr() in [buffer.data_ptr() for buffer in global_buffers()]

    assert on_the_worker(is_listed)


def test_the_distributed_optimizer_gives_each_parameters_main_weights(on_the_worker):
    def check(worker):
        from nemo_rl_lite.worker.megatron import compat

        [optimizer] = worker.backend.optimizer.megatron.chained_optimizers
        assert parameters(optimizer._get_model_param_range_map) == ["param"]
        assert parameters(optimizer._copy_main_params_to_model_params) == []
        assert compat.main_param_shard(optimizer, torch.zeros(1)) is None
        for parameter in worker.backend.model.parameters():
            start, shard = compat.main_param_shard(optimizer, parameter)
            assert start == 0
            assert shard.equal(parameter.flatten())

    on_the_worker(check)


def test_megatrons_save_strategy_takes_the_arguments_of_a_deferred_save(on_the_worker):
    def check(worker):
        from nemo_rl_lite.worker.megatron.compat import DeferredSave, strategies

        assert parameters(strategies.TorchDistSaveShardedStrategy.save) == parameters(DeferredSave.save)
        inspect.signature(strategies._replace_state_dict_keys_with_sharded_keys).bind({}, keep_only_main_replica=True)
        inspect.signature(strategies.mcore_to_pyt_state_dict).bind({}, is_loading=False)
        assert not DeferredSave.planner().flatten_state_dict

    on_the_worker(check)
