// The one source of every variant. The including file has defined the vector type for its
// instruction set: LANES, REGISTERS, vec, and the few operations that C cannot spell.
// In load_pairs and add_pair_products, a lane holds two int16 values or one int32 sum.
// In add_quad_products it holds four bytes, or two int16 sums; with VNNI, one int32 sum.
#pragma once

#include "attention.h"
#include "channelwise.h"
#include "combine.h"
#include "convolution.h"
#include "embed.h"
#include "float_linear.h"
#include "integer_linear.h"
#include "norm.h"
#include "quantise.h"
#include "sample.h"
#include "self_attention.h"
#include "store.h"

#define VARIANT(name)                                                               \
    {name, quantise, float_linear, integer_linear, embed, norm, scale_rows, store, \
     attention, self_attention, sample, convolve, channelwise, combine}
