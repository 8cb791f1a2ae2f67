// Checks what a kernel is given, and runs it without the GIL. After the first failed check, the others do nothing.
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "kernels.h"
#include "pool.h"

// How numpy's dtypes and arrays begin, which its ABI fixes. The buffer protocol has no bfloat16, and
// would describe each of a step's thousand arguments anew.
typedef struct {
    PyObject_HEAD
    PyObject *scalar_type;
    char kind, code, byte_order;
} numpy_dtype;

typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    const Py_ssize_t *shape, *strides;
    PyObject *base;
    const numpy_dtype *dtype;
    int flags;
} numpy_array;

enum { NUMPY_CONTIGUOUS = 1, BYTES = BFLOAT16 + 1, INT32, INT64, NDARRAY, UNBOUND = -1 };

static struct {
    const char *module, *name;
    PyObject *object;
} numpy_types[] = {
    [FLOAT32] = {"numpy", "float32"}, [FLOAT16] = {"numpy", "float16"},
    [BFLOAT16] = {"ml_dtypes", "bfloat16"}, [BYTES] = {"numpy", "uint8"},
    [INT32] = {"numpy", "int32"}, [INT64] = {"numpy", "int64"}, [NDARRAY] = {"numpy", "ndarray"},
};

static bool import_numpy_types(void) {
    for (int type = 0; type <= NDARRAY; type++) {
        PyObject *module = PyImport_ImportModule(numpy_types[type].module);
        numpy_types[type].object = module ? PyObject_GetAttrString(module, numpy_types[type].name) : NULL;
        Py_XDECREF(module);
        if (!numpy_types[type].object) return false;
    }
    return true;
}

// CHECK is quicker, for a condition that is safe to evaluate even after a failure.
#define CHECK(condition, ...) \
    ((condition) || PyErr_Occurred() ? (void)0 : (void)PyErr_Format(PyExc_ValueError, __VA_ARGS__))
#define REQUIRE(condition, ...) CHECK(PyErr_Occurred() || (condition), __VA_ARGS__)

static const numpy_array *as_array(PyObject *object, const char *name) {
    if (PyErr_Occurred()) return NULL;
    if (PyObject_TypeCheck(object, (PyTypeObject *)numpy_types[NDARRAY].object)) return (numpy_array *)object;
    PyErr_Format(PyExc_TypeError, "%s must be a numpy array", name);
    return NULL;
}

static bool has_type(const numpy_array *array, int type) {
    return array->dtype->scalar_type == numpy_types[type].object && array->dtype->byte_order != '>';
}

// Which of the float types the array has. If it has none, `take` will say so.
static item_type float_type_of(PyObject *object, const char *name) {
    const numpy_array *array = as_array(object, name);
    if (array && has_type(array, FLOAT16)) return FLOAT16;
    return array && has_type(array, BFLOAT16) ? BFLOAT16 : FLOAT32;
}

// The data of a contiguous array. A size that is UNBOUND is read; any other must match.
static void *take(PyObject *object, const char *name, int type, int ndim, int64_t *sizes[]) {
    const numpy_array *array = as_array(object, name);
    if (!array) return NULL;
    CHECK(has_type(array, type), "%s must be %s", name, numpy_types[type].name);
    CHECK(array->ndim == ndim, "%s must have %d dimensions, not %d", name, ndim, array->ndim);
    if (PyErr_Occurred()) return NULL;
    for (int axis = ndim - 1; axis >= 0; axis--) {
        const long long size = array->shape[axis];
        if (*sizes[axis] == UNBOUND) *sizes[axis] = size;
        CHECK(size == *sizes[axis], "%s must have size %lld on axis %d, not %lld", name,
              (long long)*sizes[axis], axis, size);
    }
    CHECK(array->flags & NUMPY_CONTIGUOUS, "%s must be contiguous", name);
    return PyErr_Occurred() ? NULL : array->data;
}

// The Python argument has the name of the C variable.
#define TAKE(array, type, ...) \
    take(array, #array, type, sizeof((int64_t *[]){__VA_ARGS__}) / sizeof(int64_t *), (int64_t *[]){__VA_ARGS__})
#define TAKE_OPTIONAL(array, ...) (array == Py_None ? NULL : TAKE(array, __VA_ARGS__))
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

// The number of sequences, where sequence b owns the tokens from starts[b] to starts[b + 1].
static int64_t take_starts(PyObject *array, const char *name, int64_t tokens, const int32_t **starts) {
    int64_t bounds = UNBOUND;
    const int32_t *at = *starts = take(array, name, INT32, 1, (int64_t *[]){&bounds});
    REQUIRE(bounds > 0 && at[0] == 0 && at[bounds - 1] == tokens, "%s must run from 0 to the number of tokens", name);
    for (int64_t b = 1; b < bounds && !PyErr_Occurred(); b++) CHECK(at[b] >= at[b - 1], "%s must not decrease", name);
    return bounds - 1;
}

static activation_kind take_activation(int number, int last) {
    REQUIRE(number >= IDENTITY && number <= last, "no activation number %d", number);
    return number;
}

// Reads a tuple as PyArg_ParseTuple does, unless a check has failed.
#define UNPACK(name, tuple, ...) \
    (REQUIRE(PyTuple_Check(tuple), name " must be a tuple"), !PyErr_Occurred() && PyArg_ParseTuple(tuple, __VA_ARGS__))

// Reads a kernel's `args`, of which the first two give `kernels` and `threads`.
#define PARSE(format, ...)                                                                                  \
    int variant_index, threads;                                                                             \
    if (!PyArg_ParseTuple(args, "ii" format, &variant_index, &threads, __VA_ARGS__)) return NULL;           \
    const variant *kernels = runnable_variant(variant_index);                                               \
    CHECK(kernels, "this processor has no variant number %d", variant_index);                               \
    CHECK(threads >= 1 && threads <= MAX_THREADS, "threads must be 1 to %d, not %d", MAX_THREADS, threads); \
    if (PyErr_Occurred()) return NULL

#define RUN(kernel, job)                                     \
    do {                                                     \
        if (PyErr_Occurred()) return NULL;                   \
        PyThreadState *thread = PyEval_SaveThread();         \
        const bool done = kernels->kernel(&job, threads);    \
        PyEval_RestoreThread(thread);                        \
        return done ? Py_NewRef(Py_None) : PyErr_NoMemory(); \
    } while (0)
