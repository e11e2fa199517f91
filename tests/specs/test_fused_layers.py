import pytest

from fewbits.specs.fused_layers import fused_groups


def test_layers_join_only_within_their_own_module():
    groups = [["0.attn.q_proj", "0.attn.k_proj", "0.attn.v_proj"], ["0.attn.o_proj"], ["1.attn.q_proj"], ["lm_head"]]
    groups += [["cross_attn.q_proj"], ["cross_attn.k_proj", "cross_attn.v_proj"], ["w1", "w3"], ["w2"]]
    assert fused_groups(name for group in groups for name in group) == groups


def test_routed_experts_are_one_module_but_many_gemms():
    routed = [f"mlp.experts.{index}.{part}" for index in (0, 1) for part in ("gate_proj", "up_proj", "down_proj")]
    shared = ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"]
    assert fused_groups(routed + shared) == [routed, shared]
    assert [len(group) for group in fused_groups(routed + shared, join_experts=False)] == [2, 1, 2, 1, 2]


@pytest.mark.parametrize(
    "groups",
    [
        pytest.param(["q_proj k_proj v_proj g_proj", "o_proj"], id="OLMo-hybrid"),
        pytest.param(["q_proj k_proj v_proj b_proj f_a_proj g_proj", "f_b_proj"], id="Kimi K3's linear attention"),
        pytest.param(["q_a_proj kv_a_proj_with_mqa g_proj", "q_b_proj"], id="Kimi K3's latent attention"),
        pytest.param(["q_proj k_proj v_proj b_proj forget_gate.f_a_proj g_a_proj", "g_b_proj"], id="GLM5-next"),
        pytest.param(["indexer.wk indexer.weights_proj", "indexer.wq_b"], id="GLM5-next's indexer"),
        pytest.param(["wq_a wkv", "compressor.wkv compressor.wgate", "wq_b"], id="DeepSeek-V4"),
        pytest.param(["q_a_proj kv_proj", "compressor.kv_proj compressor.gate_proj"], id="DeepSeek-V4 in transformers"),
    ],
)
def test_what_only_some_models_fuse_is_kept_whole(groups):
    expected = [[f"layers.{block}.attn.{part}" for part in group.split()] for block in (0, 1) for group in groups]
    assert fused_groups(name for group in expected for name in group) == expected
