"""What the compiler pass saves and what it leaves alone, which needs no card, and that it changes no bit on one."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_compiler import compile_for_h100, h100s
from gradient_loops import PROGRAMS, SHAPES, SIDE
from jax.experimental.layout import Format, Layout
from shared_buffers import count_calls, unsafe_sharing

from jax_cutlass._cuda import compiler_pass


@pytest.mark.gpu
@pytest.mark.not_simulated
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="older versions of JAX get no pass")
@pytest.mark.parametrize(
    "name", ["moe", "moe in FP8", "one layer", "float32", "loops with one body", "dependent loops", "mean"]
)
def test_results_are_those_of_the_program_as_written(name, poison_memory):
    program, added, _ = PROGRAMS[name]
    rng = np.random.default_rng(0)
    weights, x = (jnp.asarray(rng.normal(0, SIDE**-0.5, each.shape), each.dtype) for each in SHAPES[:2])
    arguments = weights, x, jnp.array([130, 0, 61, 190], jnp.int32)

    def compiled():
        return jax.jit(lambda *arguments: program(*arguments)).lower(*arguments).compile()

    edited = compiled()
    with mock.patch.object(compiler_pass, "MOST_CONSTANT_ELEMENTS", -1):
        plain = compiled()
    assert [len(re.findall(r" c:\d", each.as_text())) for each in (edited, plain)] == [added, 0]
    assert edited.as_text() != plain.as_text()
    (want,) = jax.tree.leaves(jax.device_get(plain(*arguments)))
    assert np.isfinite(want).all() and want.any()
    poison_memory()
    np.testing.assert_array_equal(*jax.tree.leaves(edited(*arguments)), want)


def compile_gradient_loop(name):
    return compile_for_h100(jax.jit(PROGRAMS[name][0]), *SHAPES)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_users_own_loop_neither_clears_nor_adds_a_gradient_unless_it_must(name, compiler):
    text = compiler(compile_gradient_loop, name).text
    assert (len(re.findall(r" c:\d", text)), text.count("AllocateBuffer")) == PROGRAMS[name][1:]
    assert unsafe_sharing(text) == []


def compile_with_layouts(side):
    plain = jax.sharding.SingleDeviceSharding(h100s(1)[0])
    turned, program = Format(Layout((0, 1, 3, 2)), plain), PROGRAMS["microbatches"][0]
    first, result = (turned, plain) if side == "argument" else (plain, turned)
    jitted = jax.jit(lambda *own: program(*own)[0], in_shardings=(first, plain, plain), out_shardings=result)
    return jitted.lower(*SHAPES).compile().as_text().partition("\n")[0]


@pytest.mark.parametrize("side", ["argument", "result"])
def test_a_program_keeps_the_layouts_that_it_asks_for(side, compiler):
    arguments, result = compiler(compile_with_layouts, side).split("->")
    assert ("{2,3,1,0}" in arguments, "{2,3,1,0}" in result) == (side == "argument", side == "result")


def names_that_the_pass_sees():
    program, (weights, x, sizes) = PROGRAMS["one layer"][0], SHAPES

    def small(*arguments):
        return program(*arguments)

    def with_constants(weights, sizes):
        return program(weights, np.ones(x.shape, x.dtype), sizes)

    def unrelated(weights):
        return weights + 1

    with mock.patch.multiple(compiler_pass, rewrite=mock.Mock(return_value=None), MOST_CONSTANT_ELEMENTS=1000):
        for function, *arguments in (small, weights, x, sizes), (with_constants, weights, sizes), (unrelated, weights):
            compile_for_h100(jax.jit(function), *arguments)
        return [re.search(rb"jit_[a-z_]+", call.args[0])[0] for call in compiler_pass.rewrite.call_args_list]


def test_xla_serializes_no_other_program_for_the_pass_nor_one_with_large_constants(compiler):
    hoisted = [b"jit_with_constants"] * (jax.__version_info__ >= (0, 12))  # Those versions make them arguments.
    assert compiler(names_that_the_pass_sees) == [b"jit_small", *hoisted]


def compile_with_a_failing_pass():
    with mock.patch.object(compiler_pass, "rewrite", side_effect=KeyError) as rewrite:
        program = PROGRAMS["microbatches"][0]
        return compile_for_h100(jax.jit(lambda *own: program(*own)), *SHAPES), rewrite.call_count


def test_a_program_on_which_the_pass_fails_compiles_unedited(compiler):
    compiled, failures = compiler(compile_with_a_failing_pass)
    assert failures == 1 and count_calls(compiled.text) > 0 and not re.search(r" c:\d", compiled.text)
