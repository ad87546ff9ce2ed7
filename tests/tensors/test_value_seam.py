"""The mirrored layouts against torch's headers, and what happens when the seam's trial fails."""

import pytest
import torch
import torchmem
from support import compile_against_torch, run_python

SOURCE = """
#include <bits/stdc++.h>
#define private public
#define protected public
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/record_function.h>
#include <c10/core/SymbolicShapeMeta.h>
#include "torch/value_layouts.h"

#define SAME(ours, a, theirs, b) static_assert(offsetof(ours, a) == offsetof(theirs, b))
#define TAG(ours, theirs) static_assert(TM_IVALUE_##ours == int(c10::IValue::Tag::theirs))
#define DTYPE(ours, theirs) static_assert(TM_DTYPE_##ours == int(c10::ScalarType::theirs))
#define TAIL(a, b) static_assert(tail + offsetof(tm_tensor_tail, a) == offsetof(Tensor, b))
using Tensor = c10::TensorImpl;
using Shape = c10::SymbolicShapeMeta;

TAG(NONE, None); TAG(TENSOR, Tensor); TAG(DOUBLE, Double); TAG(COMPLEX, ComplexDouble);
TAG(INT, Int); TAG(UINT, UInt); TAG(BOOL, Bool); TAG(STRING, String); TAG(LIST, GenericList);
TAG(DEVICE, Device);
DTYPE(INT64, Long); DTYPE(FLOAT64, Double); DTYPE(COMPLEX128, ComplexDouble); DTYPE(BOOL, Bool);
DTYPE(UINT64, UInt64);
static_assert(sizeof(tm_ivalue) == sizeof(c10::IValue));
SAME(tm_ivalue, tag, c10::IValue, tag);
SAME(tm_ivalue_holder, list, c10::detail::ListImpl, list);
SAME(tm_ivalue_holder, string, c10::ivalue::ConstantString, str_);
SAME(tm_ivalue_holder, complex_parts, c10::ivalue::ComplexHolder, val);
static_assert(offsetof(at::RecordFunction, inputs_) == TM_RECORD_INPUTS_OFFSET);
static_assert(offsetof(at::RecordFunction, outputs_) == TM_RECORD_OUTPUTS_OFFSET);
SAME(tm_symbolic_shape, sizes, Shape, sizes_);
SAME(tm_symbolic_shape, strides, Shape, strides_);
SAME(tm_symbolic_shape, storage_offset, Shape, storage_offset_);
SAME(tm_tensor_extra, symbolic_shape, c10::ExtraMeta, symbolic_shape_meta_);
static_assert(offsetof(Tensor, extra_meta_) == TM_TENSOR_EXTRA_OFFSET);
constexpr auto tail = offsetof(Tensor, sizes_and_strides_);
static_assert(tail == TM_TENSOR_TAIL_OFFSET || tail == TM_TENSOR_OLD_TAIL_OFFSET);
static_assert(tail + sizeof(tm_tensor_tail) == sizeof(Tensor));
TAIL(storage_offset, storage_offset_); TAIL(element_count, numel_); TAIL(dtype, data_type_);
TAIL(device, device_opt_); TAIL(dispatch_keys, key_set_);
static_assert(sizeof(Tensor) + offsetof(tm_compressed_tail, layout) ==
              offsetof(at::SparseCsrTensorImpl, layout_));
"""


def test_layouts_match_the_headers():
    compile_against_torch(SOURCE)


def test_a_disabled_seam_refuses_and_leaves_plain_recording_alone(monkeypatch):
    monkeypatch.setenv("TORCHMEM_DISABLE_SEAMS", "values")
    refusal = pytest.raises(torchmem.UnsupportedError, match=r"tensors=True.*torchmem doctor")
    with refusal, torchmem.record(tensors=True):
        pass
    with torchmem.record() as trace:
        torch.ones(1)
    assert trace.ops[0].name == "aten::ones"


def test_the_trial_ignores_the_caller_s_state_and_disturbs_nothing():
    source = """
        import sys, threading, warnings, torch, torchmem
        def churn():
            while not done.wait(0.0002):
                torch.cat([torch.ones(2)] * 2)
        done = threading.Event()
        threading.Thread(target=churn).start()
        torch.set_default_dtype(torch.float64)
        warnings.simplefilter("error")
        random_state = torch.get_rng_state()
        try:
            with torch.inference_mode(), torch.device("meta"), torchmem.record(tensors=True) as t:
                torch.empty(3)
        finally:
            done.set()
        assert "float64[3]" in [str(life.info) for life in t.tensors]
        assert torch.equal(random_state, torch.get_rng_state())
        assert "sympy" not in sys.modules
    """
    run_python(source)
