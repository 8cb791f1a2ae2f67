// Where a window lies in its picture.
#pragma once

#include "vec.h"

typedef struct {
    int64_t picture, row, column;
} place;

// Places are counted through the pictures, each of which has so many rows and columns of them.
INLINE place find_place(int64_t index, int64_t rows, int64_t columns) {
    return (place){index / (rows * columns), index / columns % rows, index % columns};
}

// The pixel under one tap of a window, along one axis. It may lie in the padding.
INLINE int64_t tap(const axis *along, int64_t output, int64_t index) {
    return output * along->stride + index * along->dilation - along->before;
}

// NULL outside the picture.
INLINE const float *pixel_at(const windows *from, int64_t picture, int64_t row, int64_t column) {
    if (row < 0 || row >= from->down.size || column < 0 || column >= from->across.size) return NULL;
    return from->x + ((picture * from->down.size + row) * from->across.size + column) * from->channels;
}
