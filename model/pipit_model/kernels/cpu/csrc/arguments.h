// Checks tensors that arrive as DLPack capsules, which lets us read torch's memory without
// linking against torch. After the first failed check, the others do nothing.
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "kernels.h"

// The layout of DLTensor, which the DLPack standard fixes.
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

enum { DL_CPU = 1, BYTES = BFLOAT16 + 1, INT32, INT64, UNBOUND = -1 };

static const struct {
    uint8_t code, bits;
    const char *name;
} element_types[] = {
    [FLOAT32] = {2, 32, "float32"}, [FLOAT16] = {2, 16, "float16"},
    [BFLOAT16] = {4, 16, "bfloat16"}, [BYTES] = {1, 8, "uint8"},
    [INT32] = {0, 32, "int32"}, [INT64] = {0, 64, "int64"},
};

// CHECK is quicker, for a condition that is safe to evaluate even after a failure.
#define CHECK(condition, ...) \
    ((condition) || PyErr_Occurred() ? (void)0 : (void)PyErr_Format(PyExc_ValueError, __VA_ARGS__))
#define REQUIRE(condition, ...) CHECK(PyErr_Occurred() || (condition), __VA_ARGS__)

static const dl_tensor *unwrap(PyObject *capsule, const char *name) {
    if (PyErr_Occurred()) return NULL;
    if (PyCapsule_IsValid(capsule, "dltensor")) return PyCapsule_GetPointer(capsule, "dltensor");
    PyErr_Format(PyExc_TypeError, "%s must be a DLPack capsule", name);
    return NULL;
}

static bool has_type(const dl_tensor *tensor, int type) {
    return tensor->type_code == element_types[type].code &&
           tensor->type_bits == element_types[type].bits && tensor->type_lanes == 1;
}

// Which of the float types the tensor has. If it has none, `take` will say so.
static item_type float_type_of(PyObject *capsule, const char *name) {
    const dl_tensor *tensor = unwrap(capsule, name);
    if (tensor && has_type(tensor, FLOAT16)) return FLOAT16;
    return tensor && has_type(tensor, BFLOAT16) ? BFLOAT16 : FLOAT32;
}

// The data of a contiguous CPU tensor. A size that is UNBOUND is read; any other must match.
static void *take(PyObject *capsule, const char *name, int type, int ndim, int64_t *sizes[]) {
    const dl_tensor *tensor = unwrap(capsule, name);
    if (!tensor) return NULL;
    CHECK(tensor->device_type == DL_CPU, "%s must be on the CPU", name);
    CHECK(has_type(tensor, type), "%s must be %s", name, element_types[type].name);
    CHECK(tensor->ndim == ndim, "%s must have %d dimensions, not %d", name, ndim, tensor->ndim);
    if (PyErr_Occurred()) return NULL;
    int64_t items = 1;
    bool contiguous = true;
    for (int axis = ndim - 1; axis >= 0; items *= tensor->shape[axis--]) {
        const long long size = tensor->shape[axis];
        if (*sizes[axis] == UNBOUND) *sizes[axis] = size;
        CHECK(size == *sizes[axis], "%s must have size %lld on axis %d, not %lld", name,
              (long long)*sizes[axis], axis, size);
        contiguous &= size == 1 || !tensor->strides || tensor->strides[axis] == items;
    }
    CHECK(contiguous || items == 0, "%s must be contiguous", name);
    return PyErr_Occurred() || !tensor->data ? NULL : (char *)tensor->data + tensor->byte_offset;
}

// The Python argument has the name of the C variable.
#define TAKE(capsule, type, ...)                                                        \
    take(capsule, #capsule, type, sizeof((int64_t *[]){__VA_ARGS__}) / sizeof(int64_t *), \
         (int64_t *[]){__VA_ARGS__})
#define TAKE_OPTIONAL(capsule, ...) (capsule == Py_None ? NULL : TAKE(capsule, __VA_ARGS__))
#define EXACTLY(size) (&(int64_t){size})

// Checks values[first] to values[first + count - 1].
static void require_indices(const char *name, const int32_t *values, int64_t first, int64_t count,
                            int64_t limit) {
    if (PyErr_Occurred()) return;
    for (int64_t i = first; i < first + count; i++) {
        if (values[i] >= 0 && values[i] < limit) continue;
        PyErr_Format(PyExc_ValueError, "%s holds %d, outside 0 to %lld", name, values[i],
                     (long long)limit - 1);
        return;
    }
}
