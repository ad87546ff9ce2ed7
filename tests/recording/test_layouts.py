"""The layouts that csrc/torch/layouts.h mirrors, against the installed torch's own headers."""

from support import compile_against_torch

SOURCE = """
#include <bits/stdc++.h>
#define private public
#define protected public
#include <ATen/MapAllocator.h>
#include <ATen/record_function.h>
#include <c10/core/CachingDeviceAllocator.h>
#include "base/stats.h"
#include "torch/layouts.h"

#define SAME(ours, a, theirs, b) static_assert(offsetof(ours, a) == offsetof(theirs, b))
using Record = at::RecordFunction;
using Callback = at::RecordFunctionCallback;
using Scope = at::RecordScope;
using Stats = c10::CachingDeviceAllocator::DeviceStats;

static_assert(sizeof(Callback) == sizeof(tm_record_callback));
SAME(tm_record_callback, end, Callback, end_);
SAME(tm_record_callback, scopes, Callback, scopes_);
SAME(tm_record_callback, needs_inputs, Callback, needs_inputs_);
static_assert(int(Scope::NUM_SCOPES) == TM_RECORD_SCOPE_COUNT);
static_assert(int(Scope::BACKWARD_FUNCTION) == TM_RECORD_BACKWARD_FUNCTION);
static_assert(int(Scope::TORCHSCRIPT_FUNCTION) == TM_RECORD_TORCHSCRIPT_FUNCTION);
static_assert(int(Scope::USER_SCOPE) == TM_RECORD_USER_SCOPE);
static_assert(offsetof(Record, step_callbacks_.thread_id_) == TM_RECORD_THREAD_OFFSET);
static_assert(offsetof(Record, step_callbacks_.scope_) == TM_RECORD_SCOPE_OFFSET);
static_assert(offsetof(Record, fn_) + sizeof(std::string) == TM_RECORD_HAS_SCHEMA_OFFSET);
static_assert(offsetof(Record, sequence_nr_) == TM_RECORD_SEQUENCE_OFFSET);
static_assert(offsetof(Record, fwd_thread_id_) == TM_RECORD_FORWARD_THREAD_OFFSET);
SAME(tm_tensor_impl, storage, c10::TensorImpl, storage_);
SAME(tm_tensor_impl, autograd_meta, c10::TensorImpl, autograd_meta_);
SAME(tm_storage_impl, data, c10::StorageImpl, data_ptr_);
SAME(tm_storage_impl, device, c10::StorageImpl, data_ptr_.device_);
SAME(tm_storage_impl, size_bytes, c10::StorageImpl, size_bytes_);
static_assert(int(c10::DeviceType::Meta) == TM_TORCH_DEVICE_META);
static_assert(sizeof(c10::DataPtr) == sizeof(tm_data_pointer));
SAME(tm_data_pointer, device, c10::DataPtr, device_);
static_assert(sizeof(c10::InefficientStdFunctionContext) == sizeof(tm_blob_context));
SAME(tm_blob_context, captured, c10::InefficientStdFunctionContext, deleter_);
SAME(tm_map_allocator, flags, at::MapAllocator, flags_);
SAME(tm_map_allocator, base, at::MapAllocator, base_ptr_);
static_assert(int(at::ALLOCATOR_MAPPED_SHAREDMEM) == int(TM_MAP_IS_SHARED_MEMORY));
SAME(tm_device_stats, reserved_bytes, Stats, reserved_bytes);
constexpr auto gap = offsetof(Stats, requested_bytes) - offsetof(tm_device_stats, requested_bytes);
static_assert(gap == 0 || gap == TM_DEVICE_STATS_MAP_BYTES);
"""


def test_layouts_match_the_headers():
    compile_against_torch(SOURCE)
