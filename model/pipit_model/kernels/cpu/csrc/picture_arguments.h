// Checks the arguments of the kernels for pictures.
#pragma once

#include "arguments.h"

enum { LONGEST_AXIS = 1 << 24 };

// `moves` is (kernel, stride, dilation, before, after). Any size of `out` is safe to fill.
static axis take_axis(PyObject *moves) {
    int kernel = 1, stride = 1, dilation = 1, before = 0, after = 0;
    REQUIRE(PyTuple_Check(moves), "an axis must be a tuple");
    if (!PyErr_Occurred()) PyArg_ParseTuple(moves, "iiiii", &kernel, &stride, &dilation, &before, &after);
    REQUIRE(kernel > 0 && kernel < LONGEST_AXIS && stride > 0 && dilation > 0 && before >= 0 && after >= 0,
            "a window's sizes must be positive");
    return (axis){UNBOUND, kernel, stride, dilation, before, after, UNBOUND};
}

static windows take_windows(PyObject *x, PyObject *down, PyObject *across) {
    windows w = {UNBOUND, UNBOUND, take_axis(down), take_axis(across)};
    w.x = TAKE(x, FLOAT32, &w.pictures, &w.down.size, &w.across.size, &w.channels);
    REQUIRE(w.channels > 0, "x needs a channel");
    return w;
}

#define TAKE_BY_WINDOW(array, from, channels) \
    TAKE(array, FLOAT32, &(from).pictures, &(from).down.outputs, &(from).across.outputs, channels)

static operand take_operand(PyObject *values, combine_job *job) {
    if (values == Py_None) return (operand){0};
    int64_t items = UNBOUND, places = UNBOUND;
    const float *data = TAKE(values, FLOAT32, &items, &places, &job->channels);
    REQUIRE((items == 1 || items == job->items) && (places == 1 || places == job->places),
            "an operand must have the sizes of x, or 1");
    return (operand){data, items > 1 ? places * job->channels : 0, places > 1 ? job->channels : 0};
}
