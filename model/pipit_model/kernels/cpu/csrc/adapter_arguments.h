// Finds and checks the low-rank change of each row of a product.
#pragma once

#include "arguments.h"

typedef struct {
    int32_t number;
    PyObject *parts;  // which we keep alive, since another thread may change the dict; or NULL
    low_rank change;
} held_change;

typedef struct {
    int64_t count;
    held_change *changes;
    void *rows, *narrow;
} held_changes;

// `parts` is packing.py's `Change`.
static low_rank take_change(PyObject *parts, const matrix *layer) {
    PyObject *down, *up, *first_ranks;
    low_rank c = {.panels = UNBOUND, .reach = UNBOUND};
    if (!UNPACK("a change", parts, "OOOf", &down, &up, &first_ranks, &c.unit)) return c;
    int64_t groups = pieces(layer->outputs, GROUP);
    c.type = float_type_of(down, "down") == FLOAT32 ? FLOAT32 : FLOAT16;
    c.down = TAKE(down, c.type, &c.panels, EXACTLY(layer->inputs), EXACTLY(PANEL));
    c.up = TAKE(up, c.type, &groups, &c.reach, EXACTLY(GROUP));
    c.first_ranks = TAKE(first_ranks, INT32, &groups);
    require_indices("first_ranks", c.first_ranks, 0, groups, c.panels * PANEL - c.reach + 1);
    return c;
}

// Fills in the job from each row's adapter, which may be missing from the dict `changes`.
static held_changes take_changes(linear_job *job, const int32_t *numbers, PyObject *changes) {
    held_changes held = {0};
    if (PyErr_Occurred() || !numbers || !PyDict_Size(changes)) return held;
    held.changes = PyMem_Malloc(job->rows * sizeof *held.changes);
    held.rows = PyMem_Calloc(job->rows, sizeof(adapted_row) + sizeof(int32_t));
    if (!held.changes || !held.rows) return PyErr_NoMemory(), held;
    adapted_row *adapted = held.rows;
    int32_t *by_adapter = (int32_t *)(adapted + job->rows);
    int64_t ranks = 0;
    for (int64_t row = 0, known; row < job->rows && !PyErr_Occurred(); row++) {
        for (known = 0; known < held.count && held.changes[known].number != numbers[row];) known++;
        if (known < held.count) continue;
        PyObject *key = PyLong_FromLong(numbers[row]);
        held_change *entry = &held.changes[held.count++];
        *entry = (held_change){numbers[row], key ? Py_XNewRef(PyDict_GetItem(changes, key)) : NULL};
        Py_XDECREF(key);
        if (!entry->parts) continue;
        entry->change = take_change(entry->parts, &job->layer);
        for (int64_t later = row; later < job->rows; later++) {
            if (numbers[later] != entry->number) continue;
            adapted[later].change = &entry->change;
            by_adapter[job->changed_rows++] = (int32_t)later;
            ranks += entry->change.panels * PANEL;
        }
    }
    if (PyErr_Occurred()) return held;
    float *narrow = held.narrow = PyMem_Malloc(ranks * sizeof(float));
    if (!narrow) return PyErr_NoMemory(), held;
    for (int64_t i = 0; i < job->changed_rows; i++) {
        adapted[by_adapter[i]].narrow = narrow;
        narrow += adapted[by_adapter[i]].change->panels * PANEL;
    }
    job->adapted = adapted, job->by_adapter = by_adapter;
    return held;
}

static void release_changes(const held_changes *held) {
    for (int64_t i = 0; i < held->count; i++) Py_XDECREF(held->changes[i].parts);
    PyMem_Free(held->changes);
    PyMem_Free(held->rows);
    PyMem_Free(held->narrow);
}
