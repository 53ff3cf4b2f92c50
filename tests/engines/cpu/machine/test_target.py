"""The manual's table of CPUs says what each name gives, and LLVM agrees that each CPU can run that."""

import functools
import itertools
import re

import llvmlite.binding as llvm
import pytest

import recurro
from recurro.engines.cpu.machine import target
from recurro.engines.cpu.machine.target import TARGETS, named_target
from recurro.runtime import machine as this_machine
from support.pages import ROOT

#: For each row: its target, and its names.
ROWS = [
    (names[0], names[1:])
    for line in (ROOT / "docs/deploying-to-c.md").read_text().splitlines()
    if line.startswith(("| `x86-64` |", "| `aarch64` |"))
    for names in [re.findall("`(.+?)`", line)]
]
_BYTES = """%x = load <16 x i8>, ptr %a
    %y = load <16 x i8>, ptr %b
    %u = {} <16 x i8> %x to <16 x i32>
    %v = sext <16 x i8> %y to <16 x i32>
    %m = mul <16 x i32> %u, %v
    %r = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %m)"""
_ROUNDING = "%r = fptrunc <{0} x float> %a to <{0} x bfloat>"
#: An instruction; the feature that it needs; and the operands' type, the result's and the code that LLVM
#: turns into it on a CPU that has it.
PROBES = {
    "x86-64": [
        ("popcnt", "POPCNT", "i32", "i32", "%r = call i32 @llvm.ctpop.i32(i32 %a)"),
        ("pcmpgtq", "SSE42", "<2 x i64>", "<2 x i1>", "%r = icmp sgt <2 x i64> %a, %b"),
        ("vpsllvd", "AVX2", "<8 x i32>", "<8 x i32>", "%r = shl <8 x i32> %a, %b"),
        ("vfmadd", "FMA3", "float", "float", "%r = call float @llvm.fma.f32(float %a, float %b, float %a)"),
        ("vcvtph2ps", "F16C", "<8 x half>", "<8 x float>", "%r = fpext <8 x half> %a to <8 x float>"),
        ("shlx", "bmi2", "i32", "i32", "%r = shl i32 %a, %b"),
        ("lzcnt", "abm", "i32", "i32", "%r = call i32 @llvm.ctlz.i32(i32 %a, i1 0)"),
        ("gf2p8", "gfni", "<16 x i8>", "<16 x i8>", "%r = call <16 x i8> @llvm.bitreverse(<16 x i8> %a)"),
        ("vpsraq", "AVX512VL", "<2 x i64>", "<2 x i64>", "%r = ashr <2 x i64> %a, <i64 3, i64 3>"),
        ("vpdpbusd", "avx_vnni AVX512_CLX", "ptr", "i32", _BYTES.format("zext")),
        ("vcvtneps2bf16", "avx512_bf16", "<16 x float>", "<16 x bfloat>", _ROUNDING.format(16)),
    ],
    "aarch64": [
        ("\tsdot", "ASIMDDP", "ptr", "i32", _BYTES.format("sext")),
        ("bfcvtn", "bf16", "<4 x float>", "<4 x bfloat>", _ROUNDING.format(4)),
        ("fadd\th", "ASIMDHP", "half", "half", "%r = fadd half %a, %b"),
        ("ldapr", "lrcpc", "ptr", "i64", "%r = load atomic i64, ptr %a acquire, align 8"),
        ("swp", "atomics", "ptr", "i64", "%r = atomicrmw xchg ptr %a, i64 1 seq_cst"),
    ],
}


@functools.cache
def features_in_llvm(machine, cpu):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    emitter = llvm.Target.from_triple(named_target(machine, None).triple).create_target_machine(cpu=cpu)
    return {
        feature
        for instruction, feature, operand, result, body in PROBES[machine]
        for text in [f"define {result} @f({operand} %a, {operand} %b) {{\n{body}\nret {result} %r }}"]
        if instruction in emitter.emit_assembly(llvm.parse_assembly(text))
    }


def test_the_names_of_a_row_give_one_target_and_each_row_another():
    targets = [{named_target(machine, name) for name in names} for machine, names in ROWS]
    assert sorted(x.cpu for (x,) in targets) == sorted(x.cpu for x in TARGETS.values())
    assert [x.cpu for (x,) in targets] == [names[0] for _, names in ROWS]


def test_an_unknown_name_is_an_error_that_lists_just_the_table_s():
    with pytest.raises(recurro.UnsupportedError, match="got 'znver9'") as error:
        named_target(None, "znver9")
    listed = re.search("one of (.*);", str(error.value))[1].split(", ")
    assert sorted(listed) == sorted(["native", *(name for _, names in ROWS for name in names)])


@pytest.mark.parametrize(("machine", "names"), ROWS, ids=[names[0] for _, names in ROWS])
def test_a_cpu_has_all_that_its_row_s_code_may_use_and_a_plan_asks_for_that(machine, names):
    used = features_in_llvm(machine, names[0])
    assert all(used <= features_in_llvm(machine, name) for name in names)
    needs = named_target(machine, names[0]).needs
    assert used == {feature for _, feature, *_ in PROBES[machine] if needs.intersection(feature.split())}


def test_a_plan_prefers_the_code_of_a_later_row():
    for (machine, slower), (other, faster) in itertools.pairwise(ROWS):
        assert machine != other or len(named_target(None, slower[0]).needs) < len(
            named_target(None, faster[0]).needs
        )


@pytest.mark.parametrize("is_granted", [False, True])
def test_amx_is_used_only_if_the_operating_system_grants_it(monkeypatch, is_granted):
    requests, features = [], llvm.get_host_cpu_features()
    features.update({"amx-tile": True, "amx-bf16": True, "amx-int8": True})
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(this_machine, "cpu_description", lambda: {"flags": "bmi2 amx_tile amx_bf16 amx_int8"})
    monkeypatch.setattr(this_machine, "ask_for_matrix_registers", lambda: requests.append(1) or is_granted)
    monkeypatch.setattr(target, "offers", functools.cache(this_machine.offers.__wrapped__))
    hosts = [target.host_target.__wrapped__() for _ in range(2)]
    assert len(requests) == 1
    assert all(bool(x.matrix_products) == (is_granted and x.isa.matrix_unit is not None) for x in hosts)
    assert ("amx_bf16" in hosts[0].needs) == is_granted and "bmi2" in hosts[0].needs


def test_a_plan_for_amx_has_code_for_where_that_is_refused():
    refused = {word for word in TARGETS["amx"].needs if not word.startswith("amx")}
    assert [x.needs <= refused for x in target.with_stand_ins([TARGETS["amx"]])] == [False, True]
