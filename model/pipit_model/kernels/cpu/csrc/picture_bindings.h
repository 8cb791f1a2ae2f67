// Binds the kernels for pictures.
#pragma once

#include "matrix_bindings.h"

enum { LONGEST_AXIS = 1 << 24 };

// `moves` is (kernel, stride, dilation, before, after). Any size of `out` is safe to fill.
static axis take_axis(PyObject *moves) {
    int kernel, stride, dilation, before, after;
    if (!UNPACK("an axis", moves, "iiiii", &kernel, &stride, &dilation, &before, &after)) return (axis){0};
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

static bool suits_winograd(const axis *along) {
    return along->kernel == 3 && along->stride == 1 && along->dilation == 1;
}

static PyObject *py_convolve(PyObject *self, PyObject *args) {
    PyObject *x, *down, *across, *layers, *bias, *residual, *out;
    int first_channel, channels, first_output, activation, rectifies;
    PARSE("OOOiiiO!OiOpO", &x, &down, &across, &first_channel, &channels, &first_output, &PyTuple_Type,
          &layers, &bias, &activation, &residual, &rectifies, &out);
    convolution_job job = {take_windows(x, down, across), first_channel, channels};
    REQUIRE(first_channel >= 0 && channels > 0 && channels <= job.from.channels - first_channel,
            "x lacks these channels");
    const Py_ssize_t count = PyTuple_Size(layers);
    REQUIRE(count == 1 || count == 16 || count == MOST_PRODUCTS, "a convolution has 1, 16 or 36 matrices");
    if (PyErr_Occurred()) return NULL;
    matrix matrices[MOST_PRODUCTS];
    const int64_t taps = count == 1 ? job.from.down.kernel * job.from.across.kernel : 1;
    for (Py_ssize_t at = 0; at < count; at++) {
        const matrix m = matrices[at] = take_matrix(PyTuple_GetItem(layers, at));
        REQUIRE(m.inputs % taps == 0 && m.inputs / taps == channels && m.outputs == matrices->outputs &&
                    m.bits == matrices->bits,
                "the matrices do not suit the windows");
    }
    linear_job *product = &job.product;
    *product = (linear_job){.layer = *matrices, .rectifies = rectifies};
    product->activation = take_activation(activation, SIGMOID);
    if (count > 1) {
        REQUIRE(suits_winograd(&job.from.down) && suits_winograd(&job.from.across) && channels % PANEL == 0 &&
                    matrices->outputs % PANEL == 0,
                "Winograd's products need plain windows of 3 by 3, and whole panels");
        job.side = count == 16 ? 2 : 4, job.winograd = matrices, product->layer.unit = 1;
    }
    int64_t outputs = UNBOUND;
    product->out = TAKE_BY_WINDOW(out, job.from, &outputs);
    product->residual = residual == Py_None ? NULL : TAKE_BY_WINDOW(residual, job.from, &outputs);
    product->layer.bias = TAKE(bias, FLOAT32, &outputs);
    product->rows = job.from.pictures * job.from.down.outputs * job.from.across.outputs;
    product->outputs_before = first_output, product->outputs_after = outputs - first_output - matrices->outputs;
    REQUIRE(first_output >= 0 && first_output % GROUP == 0 && product->outputs_after >= 0,
            "out lacks these outputs, or they start within a group");
    job.multiply = matrices->bits ? kernels->integers.linear : kernels->float_linear;
    RUN(convolve, job);
}

static PyObject *py_channelwise(PyObject *self, PyObject *args) {
    PyObject *x, *down, *across, *weights, *bias, *out;
    int reduce;
    PARSE("OOOiOOO", &x, &down, &across, &reduce, &weights, &bias, &out);
    REQUIRE(reduce >= WEIGHTED_SUM && reduce <= MEAN_WITH_PADDING, "no reduction number %d", reduce);
    channelwise_job job = {take_windows(x, down, across), reduce};
    if (reduce == WEIGHTED_SUM) {
        job.weights = TAKE(weights, FLOAT32, &job.from.down.kernel, &job.from.across.kernel, &job.from.channels);
        job.bias = TAKE(bias, FLOAT32, &job.from.channels);
    }
    job.out = TAKE_BY_WINDOW(out, job.from, &job.from.channels);
    REQUIRE(job.from.across.outputs > 0, "out needs a column");
    RUN(channelwise, job);
}

static PyObject *py_combine(PyObject *self, PyObject *args) {
    PyObject *x, *factor, *addend, *out;
    int activation;
    combine_job job = {UNBOUND, UNBOUND, UNBOUND};
    PARSE("OOOifO", &x, &factor, &addend, &activation, &job.slope, &out);
    job.activation = take_activation(activation, STEP_INCLUSIVE);
    job.x = TAKE(x, FLOAT32, &job.items, &job.places, &job.channels);
    REQUIRE(job.channels > 0, "x needs a channel");
    job.factor = take_operand(factor, &job);
    job.addend = take_operand(addend, &job);
    job.out = TAKE(out, FLOAT32, &job.items, &job.places, &job.channels);
    RUN(combine, job);
}
