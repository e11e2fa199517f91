"""Evidence holds for the model that it was gathered on."""

import pickle
from dataclasses import replace

import pytest

import fewbits as fb
from fewbits.specs.kernels import get_kernel

HOPPER = fb.ACCUMULATORS["hopper-wgmma-fp32"]
FP8 = HOPPER.datapaths[-1]
CUBLAS = fb.KERNELS["cublas-h100"]
FLASH = fb.ATTENTION_RECIPES["flash-attention-3-fp8"]


@pytest.mark.parametrize(
    "changed",
    [
        get_kernel("cublas-h100", accumulator="cdna3-mfma-fp32"),
        replace(CUBLAS, promote_every=64),
        replace(pickle.loads(pickle.dumps(CUBLAS)), scaling="a-first"),
        replace(FP8, fraction_bits=14),
        replace(HOPPER, zero_exponent=-200).datapaths[-1],
        fb.Accumulator("mine", "fp16", [FP8], -21).datapaths[-1],
        FLASH.changed("pv.accumulator=exact"),
        replace(FLASH, pv=FLASH.with_exact_sums().pv),
    ],
)
def test_a_changed_copy_has_none(changed):
    assert changed.evidence.startswith("none: changed")


def test_an_unchanged_copy_keeps_it_and_new_evidence_is_taken():
    assert "H100" in replace(CUBLAS, promote_every=128).evidence
    assert "H100" in replace(HOPPER, name="mine", promote_every=128).datapaths[-1].evidence
    assert "source" in replace(FLASH, name="mine").evidence
    assert replace(CUBLAS, promote_every=64, evidence="my own run").evidence == "my own run"


def test_no_preset_has_lost_its_own():
    presets = [*fb.ACCUMULATORS.values(), *fb.KERNELS.values(), *fb.ATTENTION_RECIPES.values()]
    assert [each for each in presets if "none:" in each.evidence] == []
