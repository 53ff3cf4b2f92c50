"""Nodes with regions lose the results, carries and operands that nothing needs."""

from recurro.passes.dead_code import remove_dead_code
from support.ir import assert_same_text, parsed, rewritten


def test_a_scan_keeps_only_the_carries_that_reach_a_used_result():
    before = """
        def main(a: float32, b: float32, c: float32, xs: float32[s0], zs: float32[s0], w: float32):
            def step(a: float32, b: float32, c: float32, x: float32, z: float32, w: float32):
                dead: float32 = pointwise(b, z, function='add')
                also: float32 = pointwise(dead, w, function='mul')
                return c, also, x, dead, a
            p: float32
            q: float32
            r: float32
            us: float32[s0]
            ys: float32[s0]
            p, q, r, us, ys = scan(step, a, b, c, xs, zs, w, steps=s0, carries=3, sequences=2,
                reverse=(True,), masked=False, yields=((), ()), yield_dtypes=(float32, float32), longest=0)
            return ys
    """
    after = """
        def main(a: float32, b: float32, c: float32, xs: float32[s0], zs: float32[s0], w: float32):
            def step(a: float32, c: float32, x: float32):
                return c, x, a
            p: float32
            r: float32
            ys: float32[s0]
            p, r, ys = scan(step, a, c, xs, steps=s0, carries=2, sequences=1,
                reverse=(True,), masked=False, yields=((),), yield_dtypes=(float32,), longest=0)
            return ys
    """
    assert_same_text(rewritten(parsed(before), remove_dead_code), after)


def test_a_loop_keeps_its_condition_and_a_branch_its_used_results():
    before = """
        def main(go: bool, a: float32, b: float32):
            def body(go: bool, a: float32, b: float32):
                stop: bool = pointwise(go, function='not')
                def then(a: float32, b: float32):
                    return a, b
                def otherwise(a: float32, b: float32):
                    return a, b
                p: float32
                q: float32
                p, q = if_(then, otherwise, go, a, b)
                return stop, p, a
            end: bool
            x: float32
            y: float32
            end, x, y = while_(body, go, a, b, carries=3)
            return y
    """
    after = rewritten(parsed(before), remove_dead_code)
    loop, _, branch = after.walk()
    assert (len(loop.outputs), len(branch.inputs), len(branch.outputs)) == (3, 2, 1)
