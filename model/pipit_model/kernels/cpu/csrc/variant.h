// The one source of every variant. The including file has defined the vector type for its
// instruction set: LANES, REGISTERS, vec, and the few operations that C cannot spell.
// In add_pair_products, a lane holds two int16 values or one int32 sum.
// In add_byte_products it holds four bytes or one int32 sum. On x86 the second operand is unsigned.
// add_quad_products is the same with two int16 sums, where that is quicker.
#pragma once

#include "attention.h"
#include "channelwise.h"
#include "combine.h"
#include "convert.h"
#include "convolution.h"
#include "delta_rule.h"
#include "embed.h"
#include "experts.h"
#include "float_linear.h"
#include "integer_kernels.h"
#include "norm.h"
#include "quantise.h"
#include "self_attention.h"
#include "short_head.h"
#include "store.h"

#define VARIANT(name)                                                                \
    {name, quantise, float_linear, INTEGER_KERNELS, embed, norm, scale_rows, store, \
     attention, self_attention, delta_rule, sample, draw_from_head, convolve, channelwise, combine, \
     route, mix_experts, convert}
