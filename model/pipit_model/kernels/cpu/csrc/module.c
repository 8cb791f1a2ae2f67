// The Python module. Each function checks every shape, type and index before it runs its kernel.
#include "matrix_bindings.h"
#include "mixer_bindings.h"
#include "picture_bindings.h"
#include "sampling_bindings.h"

static PyObject *py_variants(PyObject *self, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (int index = 0; names && runnable_variant(index); index++) {
        PyObject *name = PyUnicode_FromString(runnable_variant(index)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"variants", py_variants, METH_NOARGS, NULL},
    {"quantise", py_quantise, METH_VARARGS, NULL},
    {"convert", py_convert, METH_VARARGS, NULL},
    {"linear", py_linear, METH_VARARGS, NULL},
    {"route", py_route, METH_VARARGS, NULL},
    {"mix_experts", py_mix_experts, METH_VARARGS, NULL},
    {"convolve", py_convolve, METH_VARARGS, NULL},
    {"channelwise", py_channelwise, METH_VARARGS, NULL},
    {"combine", py_combine, METH_VARARGS, NULL},
    {"embed", py_embed, METH_VARARGS, NULL},
    {"norm", py_norm, METH_VARARGS, NULL},
    {"scale", py_scale, METH_VARARGS, NULL},
    {"store", py_store, METH_VARARGS, NULL},
    {"rotate_queries", py_rotate_queries, METH_VARARGS, NULL},
    {"attention", py_attention, METH_VARARGS, NULL},
    {"self_attention", py_self_attention, METH_VARARGS, NULL},
    {"delta_rule", py_delta_rule, METH_VARARGS, NULL},
    {"sample", py_sample, METH_VARARGS, NULL},
    {"draw", py_draw, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return import_numpy_types() ? PyModuleDef_Init(&definition) : NULL; }
