#include "torch/dtype_seam.h"

#include "torch/linker.h"
#include "torch/meta_seam.h"
#include "trace/recorder.h"

enum {
    RECENT_COUNT = 8
};

/* The size is a number, or for the meta device the address of a c10::SymInt. */
typedef void (*resizer)(tm_storage_impl *, uintptr_t size);

static struct {
    resizer cpu, cuda, meta;
} torch;

/* Many kernels make an empty tensor and resize it at once. A resize is told only the storage, so
 * each thread remembers the dtypes of its latest empty ones. */
static _Thread_local struct {
    const tm_storage_impl *storages[RECENT_COUNT];
    uint8_t dtypes[RECENT_COUNT], count;
} recent;

static void
report(tm_storage_impl *storage, uint8_t dtype, bool was_resized)
{
    tm_torch_device device = storage->device;
    if (TM_UNLIKELY(device.type == TM_TORCH_DEVICE_META))
        tm_meta_seam_note(storage, dtype, was_resized);
    else if (storage->data != NULL && dtype != 0 && device.type <= TM_TORCH_DEVICE_CUDA)
        tm_recorder_note_tensor(device.type == TM_TORCH_DEVICE_CPU ? TM_CPU : device.index,
                                (uintptr_t)storage->data, dtype);
}

void
tm_dtype_seam_note_tensor(tm_storage_impl *storage, uint8_t dtype)
{
    if (TM_LIKELY(storage->size_bytes != 0)) {
        report(storage, dtype, false);
        return;
    }
    size_t slot = recent.count++ % RECENT_COUNT;
    recent.storages[slot] = storage;
    recent.dtypes[slot] = dtype;
}

static void
resize(resizer original, tm_storage_impl *storage, uintptr_t size)
{
    uint8_t dtype = 0;
    for (size_t age = RECENT_COUNT; storage->size_bytes == 0 && age > 0; age--) {
        size_t slot = (recent.count - age) % RECENT_COUNT;
        dtype = recent.storages[slot] == storage ? recent.dtypes[slot] : dtype;
    }
    original(storage, size);
    report(storage, dtype, true);
}

static void
on_resize_cpu(tm_storage_impl *storage, uintptr_t size)
{
    resize(torch.cpu, storage, size);
}

static void
on_resize_cuda(tm_storage_impl *storage, uintptr_t size)
{
    resize(torch.cuda, storage, size);
}

static void
on_resize_meta(tm_storage_impl *storage, uintptr_t size)
{
    resize(torch.meta, storage, size);
}

static struct {
    const char *library, *name;
    resizer replacement, *original;
    tm_rebinding rebinding;
} hooks[] = {
    {.library = "libtorch_cpu.so",
     .name = "_ZN2at6native16resize_bytes_cpuEPN3c1011StorageImplEm",
     .replacement = on_resize_cpu,
     .original = &torch.cpu},
    {.library = "libtorch_cuda.so",
     .name = "_ZN2at6native17resize_bytes_cudaEPN3c1011StorageImplEm",
     .replacement = on_resize_cuda,
     .original = &torch.cuda},
    {.library = "libtorch_cpu.so",
     .name = "_ZN2at6native17resize_bytes_metaEPN3c1011StorageImplENS1_6SymIntE",
     .replacement = on_resize_meta,
     .original = &torch.meta},
};

void
tm_dtype_seam_attach(void)
{
    for (size_t index = 0; index < TM_COUNT_OF(hooks); index++) {
        tm_error ignored;
        if (*hooks[index].original == NULL)
            *hooks[index].original = tm_find_symbol(hooks[index].library, hooks[index].name);
        if (*hooks[index].original != NULL)
            (void)tm_rebind(&hooks[index].rebinding, hooks[index].library, hooks[index].name,
                            hooks[index].replacement, &ignored);
    }
}

void
tm_dtype_seam_detach(void)
{
    for (size_t index = 0; index < TM_COUNT_OF(hooks); index++)
        tm_rebinding_undo(&hooks[index].rebinding);
}
