"""The check of a GEMM, which passes only the arithmetic that was declared, and says what else would explain it."""

from dataclasses import replace
from typing import Any

from ...base.names import look_up
from ...specs.accumulators import ACCUMULATORS, Accumulator
from ...specs.formats import FP32, Format
from ...specs.kernels import Kernel
from .calls import Arguments, Call
from .explaining import judge_product
from .gemms.faults import Cause
from .gemms.judging import STATUSES, Diagnosis
from .gemms.problem import KNOWN, Arithmetic, Problem
from .gemms.screening import DIFFERENT, TELLING
from .gemms.search import presets, wide_side
from .originals import with_operands_judged
from .reading import read_call, with_true_output
from .stored.elements import BF16, FP16

SUM_FORMATS = {format.name: format for format in (FP32, FP16, BF16)}


def _declared(accumulator: str | Accumulator, allow_bf16_partials: bool, call: Call) -> Arithmetic:
    """A format allows every accumulator that sums in it or in FP32. A preset allows itself."""
    is_given = isinstance(accumulator, Accumulator)
    named: Any = accumulator if is_given else look_up("accumulator", accumulator, {**ACCUMULATORS, **SUM_FORMATS})
    is_preset = isinstance(named, Accumulator)
    sums = (FP32, named.output if is_preset else named, *([BF16] if allow_bf16_partials else []))
    accumulators = [named] if is_preset else [each for each in ACCUMULATORS.values() if each.output in sums]
    conversions = [format for format in KNOWN.conversions if not _unconverted(call, format)]
    return Arithmetic(tuple(accumulators), sums, tuple(conversions))


def _unconverted(call: Call, format: Format) -> list[str]:
    """The sides that are neither in that format, nor said to be rounded to it."""
    readings = zip(call.sides, (call.a, call.b), strict=True)
    return [side.name for side, reading in readings if format not in (side.conversion, reading.format)]


def _undeclared(kernel: Kernel, seen: Problem, call: Call, declared: Arithmetic) -> dict[str, str]:
    """The arguments under which the kernel would be allowed, with the formats of `seen`."""
    arguments = {}
    if too_narrow := declared.too_narrow(kernel):
        arguments["accumulator"] = too_narrow.name
    elif kernel.accumulator not in declared.accumulators:
        arguments["accumulator"] = kernel.accumulator.name
    for side, theirs, ours in zip("ab", seen.formats, call.whole.formats, strict=True):
        if theirs != ours:
            arguments[f"{side}_format"] = theirs.name
    if kernel.widen and kernel.widen != wide_side(seen):
        arguments |= {f"{side}_format": kernel.widen.name for side in _unconverted(call, kernel.widen)}
    if seen.output != call.whole.output:
        arguments["d_format"] = seen.output.name
    return arguments


def _is_telling(found: Diagnosis, described: Diagnosis) -> bool:
    """Whether bits show the other arithmetic, so that errors of an allowed size cannot excuse it."""
    sample = described.sample
    if sample.output != found.sample.output and len(sample.d[sample.d.isfinite()].unique()) >= TELLING:
        return True
    return described.status == "consistent" and int((found.mismatches == DIFFERENT).sum()) >= TELLING


def _in_words(sums: str, problem: Problem) -> str:
    names = ("float32" if format.name == "tf32" else format.name.upper() for format in problem.formats)
    operands = " and ".join(dict.fromkeys(names))
    return f"{operands} operands summed in {sums}, and an output in {problem.output.name.upper()}"


def _refusal(found: Diagnosis, described: Diagnosis, kernel: Kernel, undeclared: dict[str, str]) -> Diagnosis:
    """`found` as a failure that names the other arithmetic, and the arguments that declare it."""
    allowed = found.sample.allowed
    meant = allowed.accumulators[0].name if len(allowed.accumulators) == 1 else allowed.sums[1].name.upper()
    sums = " with ".join([kernel.sums, " and ".join(kernel.choices)]) if kernel.choices else kernel.sums
    other = _in_words(sums, described.sample)
    has_bits = described.status == "consistent"
    evidence = (
        f"It has the bits of {other}" if has_bits else f"Its errors are like those of {other}, as a fault's may be"
    )
    arguments = ", ".join(f"{name}={value!r}" for name, value in undeclared.items())
    is_wrong = found.status == "wrong" or _is_telling(found, described)
    opening = "The output is wrong for" if is_wrong else "The data cannot show that the output comes from"
    return replace(
        found,
        status="wrong" if is_wrong else "undecided",
        verdict=f"{opening} the arithmetic that was declared: {_in_words(meant, found.sample)}. "
        f"{evidence}. If that is meant, pass {arguments}.",
        cause=Cause(f"undeclared arithmetic: {arguments}", kernel.sums, described.sample.fit(kernel).matched),
        explained_by=None,
        undeclared=undeclared,
    )


def _described(given: Arguments, call: Call, declared: Arithmetic) -> Diagnosis:
    """The product as `diagnose` sees it, with what was declared counted as sound too."""
    guessed = read_call(given, guessing=True)
    if guessed.notes == call.notes:  # the same formats, so what has been emulated still holds
        guessed = call
    others = [each for each in declared.accumulators if each not in KNOWN.accumulators]
    allowed = Arithmetic((*KNOWN.accumulators, *others), (*KNOWN.sums, *declared.sums))
    return judge_product(guessed, replace(with_true_output(guessed), allowed=allowed))


def _checked_product(given: Arguments, call: Call, declared: Arithmetic) -> Diagnosis:
    whole = replace(call.whole, allowed=declared)
    if len(declared.accumulators) == 1 and not presets(whole.corner, ()):
        formats = " by ".join(format.name for format in whole.formats)
        raise ValueError(
            f"{declared.accumulators[0].name} cannot multiply {formats} under these scales. "
            "Check `accumulator`, or name the formats that it is given: a_format and b_format."
        )
    found = judge_product(call, whole)
    if found.status == "consistent":
        return found

    described = _described(given, call, declared)
    kernel = described.explained_by
    if not described.passed or kernel is None:
        return max(described, found, key=lambda each: STATUSES.index(each.status))
    undeclared = _undeclared(kernel, described.sample, call, declared)
    # A narrower format that holds the operands' very values is at fault only if its sums err more.
    is_coarser = kernel.widen or undeclared.keys() & {"accumulator", "d_format"}
    if undeclared and (not found.passed or (is_coarser and _is_telling(found, described))):
        return _refusal(found, described, kernel, undeclared)
    return found


def check(given: Arguments, accumulator: str | Accumulator = "fp32") -> Diagnosis:
    """The verdict of `assert_gemm` and of `fewbits check`."""
    call = read_call(given, guessing=False)
    declared = _declared(accumulator, given.allow_bf16_partials, call)
    return with_operands_judged(_checked_product(given, call, declared), call)
